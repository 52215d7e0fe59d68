"""A digest of the code behind a backend, so that a pass does not outlive a change to it."""

import ast
import hashlib
import importlib.util
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import all_suffixes
from importlib.metadata import Distribution, PackageNotFoundError, version
from pathlib import Path

_CORE = "opdock"
_SIBLING_IMPORT = re.compile(rb"^\s*(?:from|import) (opdock_\w+)", re.MULTILINE)
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_LARGEST_READ = 16 << 20
"""A larger file is a vendor's library, for which its size and date stand in."""


def fingerprint(module: str, distribution: Distribution | None) -> str:
    """A digest of the package that holds `module`, and of the `opdock_*` packages that it imports.

    A plugin that is a single module also counts the files that come with it. Other dependencies
    count by their installed versions.
    """
    digest, packages = hashlib.sha256(), [module.partition(".")[0]]
    files = _files(packages[0])
    for name, path in list(files.items()):
        if "/" not in name:  # It is a single module, and no package.
            files |= _companions(path, distribution)
    pending = [files]
    for files in pending:  # The list grows as imports are found.
        for name, content in _contents(files):
            digest.update(hashlib.sha256(name.encode()).digest() + hashlib.sha256(content).digest())
            if name.endswith(".py"):
                imported = {match.decode() for match in _SIBLING_IMPORT.findall(content)}
                packages += (new := sorted(imported.difference(packages)))
                pending += map(_files, new)
    # The built-in devices share a distribution with the server, whose libraries run no kernel.
    if distribution and distribution.name != _CORE:
        digest.update(repr(sorted(set(_requirements(distribution)))).encode())
    return digest.hexdigest()[:24]


def has_files(module: str) -> bool:
    """Whether `fingerprint` can see its code, as it cannot a script's or a notebook's."""
    return bool(_files(module.partition(".")[0]))


def _files(package: str) -> dict[str, Path]:
    """The files of a package or module, by their names from the folder that holds it."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # It was made in memory, as `__main__` may be.
        return {}
    if spec and spec.submodule_search_locations:
        return _within(map(Path, spec.submodule_search_locations))
    return _within([Path(spec.origin)] if spec and spec.origin else [])


def _companions(module: Path, distribution: Distribution | None) -> dict[str, Path]:
    """The other files of a plugin that is a single module.

    Once it is installed, its distribution lists them. A source folder also holds reports and the
    like, so there they are the neighbours that its code imports or names in a string.
    """
    folder = module.parent
    if folder.name in _INSTALL_FOLDERS:
        listed = map(str, (distribution and distribution.files) or ())
        return {name: folder / name for name in listed if ".dist-info" not in name}
    found, sources = dict[str, Path](), [module]
    for source in sources:  # The list grows as neighbours are found.
        named = _within(_neighbours(source, folder))
        sources += (x for name, x in named.items() if name not in found and x.suffix == ".py")
        found |= named
    return found


def _neighbours(source: Path, folder: Path) -> list[Path]:
    """The files and folders in `folder` that a Python file imports, or names in a string."""
    try:
        nodes, present = [*ast.walk(ast.parse(source.read_bytes()))], [*folder.iterdir()]
    except (OSError, SyntaxError, ValueError):
        return []
    modules = {x.name for x in nodes if isinstance(x, ast.alias)}
    modules |= {x.module for x in nodes if isinstance(x, ast.ImportFrom) and x.module}
    texts = (x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str))
    names = {text.partition("/")[0] for text in texts if not text.startswith(".")}
    names |= {x.partition(".")[0] + suffix for x in modules for suffix in ("", *all_suffixes())}
    return [path for path in present if path.name in names]


def _within(roots: Iterable[Path]) -> dict[str, Path]:
    """Each file that is one of `roots` or lies under one, by its name from that root's folder."""
    paths = ((path, root.parent) for root in roots for path in (root, *root.rglob("*")))
    return {path.relative_to(top).as_posix(): path for path, top in paths if path.is_file()}


def _contents(files: dict[str, Path]) -> Iterator[tuple[str, bytes]]:
    for name, path in sorted(files.items()):
        if "__pycache__" not in name:
            with suppress(OSError):  # What cannot be read cannot run either.
                yield name, _content(path)


def _content(path: Path) -> bytes:
    status = path.stat()
    if status.st_size > _LARGEST_READ:
        return f"{status.st_size} {status.st_mtime_ns}".encode()
    return path.read_bytes()


def _requirements(distribution: Distribution) -> Iterator[tuple[str, str]]:
    """The name and version of each that is installed, those of its extras too."""
    for requirement in distribution.requires or ():
        if (name := re.split(r"[^\w.-]", requirement)[0]) != _CORE:
            with suppress(PackageNotFoundError):
                yield name, version(name)
