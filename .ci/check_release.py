"""Installs HEAD as users would, outside the checkout: from wheels, from sdists and from git URLs.

Run it before a release. It needs a C compiler, a package index and the Hugging Face hub.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROUTES = ("sdist and wheel", "git URL")
"""pip installs an sdist by building its wheel and installing that, so one build checks both."""
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    sources: dict[str, str]
    """What pip takes, for each route."""


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    shown = " ".join(map(str, command))
    require(done.returncode == 0, f"{shown}\n{done.stdout}{done.stderr}")
    return done.stdout


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {fault}")


class Environment:
    def __init__(self, folder: Path) -> None:
        venv.create(folder, with_pip=True, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"

    def install(self, *requirements: str) -> None:
        run(self.python, "-m", "pip", "install", "--no-compile", *requirements)

    def uninstall(self, name: str) -> None:
        run(self.python, "-m", "pip", "uninstall", "--yes", name)

    def opdock(self, *arguments: str) -> str:
        return run(self.folder / "bin" / "opdock", *arguments)

    def our_names(self) -> set[Path]:
        """Every package, record and script of ours, even as an empty folder."""
        return set(self.folder.rglob("*opdock*"))


def build(project: Path, clone: Path, tools: Environment) -> Distribution:
    """Builds the sdist, and from that the wheel, so a file that the sdist lacks shows."""
    declared = tomllib.loads((project / "pyproject.toml").read_text("utf-8"))
    name, version = declared["project"]["name"], declared["project"]["version"]
    print(f"building {name} {version}", flush=True)
    wanted = declared["tool"].get("scikit-build", {}).get("wheel", {}).get("packages")
    packages = [project / package for package in wanted or [name.replace("-", "_")]]
    built = Path("dist", name).absolute()
    tools.install(*declared["build-system"]["requires"])
    run(tools.python, "-m", "build", "--sdist", "--no-isolation", "--outdir", built, project)
    (sdist,) = built.glob("*.tar.gz")
    run(tools.python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", built, sdist)
    (wheel,) = built.glob("*.whl")
    check_wheel(wheel, packages, (clone / "LICENSE").read_bytes())
    with tarfile.open(sdist) as archive:
        junk = [path for path in archive.getnames() if "tests" in Path(path).parts]
    require(not junk, f"{sdist.name} holds {junk}")
    url = f"git+{clone.as_uri()}#subdirectory={project.relative_to(clone)}"
    return Distribution(name, version, dict(zip(ROUTES, (str(wheel), url), strict=True)))


def check_wheel(wheel: Path, packages: Sequence[Path], licence: bytes) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        licences = [archive.read(name) for name in names if name.endswith("/licenses/LICENSE")]
    require(licences == [licence], f"{wheel.name} lacks the project's licence")
    held = {name for name in names if ".dist-info/" not in name and not name.endswith(".native")}
    expected = {f"{package.name}/py.typed" for package in packages} | {
        path.relative_to(package.parent).as_posix()
        for package in packages
        for path in package.rglob("*")
        if path.is_file()
    }
    require(held == expected, f"{wheel.name} differs from its packages in {held ^ expected}")


def check_product(user: Environment) -> None:
    user.opdock("conform", "cpu", "--profile", "quick", "--op", "matmul", "--html", "report.html")
    question = "What is the capital of France?"
    answer = user.opdock("run", MODEL, "--quant", "q8_0", "--temp", "0", "-n", "16", "-p", question)
    require("Paris" in answer, f"the model answered {answer!r}")


def check_plugin(user: Environment, plugin: Distribution, route: str) -> None:
    name, before = plugin.name.removeprefix("opdock-"), user.our_names()
    user.install(plugin.sources[route])
    report = json.loads(user.opdock("devices", "--json"))
    entry = {"name": name, "distribution": f"{plugin.name} {plugin.version}", "problem": None}
    require(entry in report["plugins"], f"{plugin.name} does not load: {report['plugins']}")
    problems = {each["backend"]: each["problem"] or "" for each in report["backends"]}
    require(name in problems, f"`opdock devices` does not show {name}")
    require("No module named" not in problems[name], f"{plugin.name}: {problems[name]}")
    user.uninstall(plugin.name)
    require(user.our_names() == before, f"{plugin.name} left {user.our_names() ^ before}")
    require(plugin.name not in user.opdock("devices"), f"{plugin.name} is still shown")


def check_release(work: Path) -> None:
    clone = work / "clone"
    run("git", "clone", "--quiet", ROOT, clone)
    # `user` gets nothing but what the distributions ask for, so a missing dependency shows.
    tools, user = Environment(work / "tools"), Environment(work / "user")
    tools.install("build")
    projects = [clone, *sorted(path.parent for path in clone.glob("plugins/*/pyproject.toml"))]
    product, *plugins = (build(project, clone, tools) for project in projects)
    require({each.version for each in plugins} == {product.version}, "the versions differ")
    for route in ROUTES:
        print(f"{route}: {product.name}", flush=True)
        user.install(product.sources[route])
        check_product(user)
        for plugin in plugins:
            print(f"{route}: {plugin.name}", flush=True)
            check_plugin(user, plugin, route)
        user.uninstall(product.name)
        require(not user.our_names(), f"{product.name} left {user.our_names()}")


def main() -> None:
    # The first would reach into the checkout. The second would hide what an uninstall leaves.
    for variable in "PYTHONPATH", "PYTHONDONTWRITEBYTECODE":
        os.environ.pop(variable, None)
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        os.environ["OPDOCK_HOME"] = str(Path(work, "home"))
        check_release(Path(work))
    print("passed")


if __name__ == "__main__":
    main()
