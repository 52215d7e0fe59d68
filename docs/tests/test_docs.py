"""The docs' examples run, and the commands, files, tests and pages that they name exist.

The release's docs are a promise, so their examples, commands and routes are checked too.
"""

import itertools
import json
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache, partial
from pathlib import Path

import pytest
from compatibility import release
from markdown_it import MarkdownIt

from opdock import cli
from opdock_conformance.waivers import load_waivers
from opdock_testing import write_model

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("examples/**/README.md")])
FOLDERS = {".ci", "benchmarks", "examples", "plugins"} | {
    tests.parent.name for tests in ROOT.glob("[a-z]*/tests")
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

NAMED_PAGES = {f"released/{page.at}": page for page in release.pages()} | {
    page.relative_to(ROOT).as_posix(): page for page in PAGES
}
each_page_of_both = pytest.mark.parametrize("page", NAMED_PAGES.values(), ids=list(NAMED_PAGES))

NO_LONGER_RUN = {"released/docs/architectures.md-0"}
"""Examples of the release that it called unstable, or whose upgrade step is in CHANGELOG.md."""


def tokens(page):
    return parsed(page.read_text("utf-8"))


@cache
def parsed(text):
    blocks = MarkdownIt().enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def fenced(page, language):
    return [x.content for x in tokens(page) if x.type == "fence" and x.info == language]


def spans(page):
    return [x.content for x in tokens(page) if x.type == "code_inline"]


def shell_commands(page):
    lines = "".join(fenced(page, "sh")).replace("\\\n", " ").splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    runs = (run for x in words for run in itertools.groupby(x, ("&&", "|").__contains__))
    return [list(command) for is_operator, command in runs if not is_operator]


def opdock_commands(page):
    """The arguments of each, whatever runs it: gdb, `python -m` or a wrapper script."""
    return [
        words[at + 1 :]
        for words in shell_commands(page)
        for at, word in enumerate(words)
        if word in ("opdock", ".venv/bin/opdock") and words[0] not in ("cd", "git", "pip")
    ]


@pytest.fixture(scope="module")
def application():
    return cli.application()


EXAMPLES = {
    code: f"{name}-{at}"
    for name, page in NAMED_PAGES.items()
    for at, code in enumerate(fenced(page, "python"))
    if page.name != TUTORIAL.name
    and "def test_" not in code
    and f"{name}-{at}" not in NO_LONGER_RUN
}
"""Each distinct example that is a whole program, and its name."""


@pytest.mark.parametrize("code", EXAMPLES, ids=EXAMPLES.get)
def test_python_examples_run(code, request, tmp_path):
    if SMOLLM in code:
        request.getfixturevalue("needs_cpu")
        request.getfixturevalue("smollm")
    # The warning "using cpu, as ..." says that this machine has GPU plugins but no GPU.
    command = [sys.executable, "-W", "error::UserWarning", "-W", "ignore:using", "-c", code]
    subprocess.run(command, cwd=tmp_path, check=True)


def is_quick(arguments):
    """Whether it ends within seconds on any machine."""
    device = dict(itertools.pairwise(arguments)).get("--device", "demo")
    if arguments[0] in ("run", "plan"):
        return SMOLLM in arguments and device == "demo"
    return arguments[0] in ("devices", "new-backend", "--help", "--version")


@pytest.mark.parametrize(
    "arguments",
    sorted(
        {tuple(x) for page in NAMED_PAGES.values() for x in opdock_commands(page) if is_quick(x)}
    ),
    ids=" ".join,
)
def test_quick_commands_run(arguments, opdock, demo, request):
    if SMOLLM in arguments:
        request.getfixturevalue("smollm")
        demo()
    result = opdock(*arguments, *["-n", 2] * (arguments[0] == "run"))
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip()


@each_page_of_both
def test_every_opdock_command_parses(page, application):
    for name, *arguments in opdock_commands(page):
        if name in application.commands:
            application.commands[name].make_context(name, arguments)
        else:
            assert name in flags_of(application)


def flags_of(command):
    return {"--help", *(name for x in command.params for name in (*x.opts, *x.secondary_opts))}


@each_page_of_both
def test_commands_in_the_text_have_their_flags(page, application):
    for span in spans(page):
        if found := re.match("opdock ([a-z][a-z-]*)(?= |$)", span):
            flags = re.findall(r"(?<=[ \[])--?[a-z][\w-]*", span)
            assert set(flags) <= flags_of(application.commands[found[1]]), span


@each_page_of_both
def test_named_routes_exist(page):
    source = "".join(x.read_text("utf-8") for x in ROOT.glob("llm/opdock_llm/server/**/*.py"))
    pattern = r"(?:(?:localhost|127\.0\.0\.1):\d+|`GET |`POST )(/[\w/.-]*\w)"
    for route in re.findall(pattern, page.read_text("utf-8")):
        # The first is the base URL for clients, and FastAPI adds the second.
        assert route in ("/v1", "/openapi.json") or f'"{route}"' in source, route


@each_page
def test_other_commands_name_what_exists(page):
    for program, *arguments in shell_commands(page):
        if program == "make":
            makefile = (ROOT / "Makefile").read_text()
            assert all(f"\n{x}:" in makefile for x in arguments if "=" not in x), arguments
        elif program.endswith("python") and (script := ROOT / arguments[0]).exists():
            own = " ".join(arguments).partition("opdock ")[0].partition("python ")[0]
            source = "".join(x.read_text() for x in [*script.glob("*.py")] or [script])
            for flag in re.findall(r" --([a-z][\w-]*)", own):
                assert re.search(rf'"--{flag}"|\b{flag.replace("-", "_")}: ', source), flag


@each_page
def test_named_files_exist(page):
    words = [*spans(page), *(word for words in shell_commands(page) for word in words)]
    for word in words:
        found = re.match(r"(?:\./)?(([\w.]+)/[\w./*-]*)(?:$|\[|::)", word)
        if found and found[2] in FOLDERS:
            assert any(ROOT.glob(found[1])), word


@cache
def modules_of_tests():
    paths = (x for folder in FOLDERS for x in ROOT.glob(f"{folder}/**/test_*.py"))
    return {path: path.read_text("utf-8") for path in paths}


@each_page
def test_named_tests_exist(page):
    """Where a table's row or a line names a file before them, they are in that file."""
    for line in page.read_text("utf-8").splitlines():
        sources = modules_of_tests().values()
        for name in re.findall(r"`([\w/]*test_[\w.]+)`", line):
            if name.endswith(".py"):
                sources = [text for path, text in modules_of_tests().items() if path.match(name)]
                assert sources, name
            elif name.startswith("test_"):
                assert any(f"def {name}(" in text for text in sources), name


def test_each_guarantee_names_its_tests():
    sections = re.split("^## ", (DOCS / "guarantees.md").read_text("utf-8"), flags=re.MULTILINE)
    assert sum(bool(re.search(r"`test_\w+`", section)) for section in sections[1:]) == 5


@each_page_of_both
def test_data_examples_load(page, tmp_path):
    for text in fenced(page, "json"):
        json.loads(text)
    for text in fenced(page, "toml"):
        if "waiver" in tomllib.loads(text):
            (tmp_path / "waivers.toml").write_text(text)
            assert load_waivers(tmp_path / "waivers.toml")


TUTORIALS = {
    tuple(fenced(page, "python")): name
    for name, page in NAMED_PAGES.items()
    if page.name == TUTORIAL.name
}
"""Today's tutorial, and the release's if its code differs."""


@pytest.mark.parametrize("name", TUTORIALS.values())
def test_the_tutorials_first_kernel_fails_as_it_says_and_its_second_passes(
    name, opdock, demo, tmp_path
):
    wrong, right = fenced(NAMED_PAGES[name], "python")[:2]
    conform = next(x for x in opdock_commands(NAMED_PAGES[name]) if "rms_norm" in x)
    demo(wrong)
    shown = opdock(*conform).stdout
    quoted = next(text for text in fenced(TUTORIAL, "text") if text.startswith("FAIL"))
    assert all(line in shown for line in quoted.splitlines() if "opdock-cases" not in line), shown
    demo(right)
    assert opdock(*conform, "--json", "report.json").returncode == 0
    cells = json.loads((tmp_path / "report.json").read_text())["devices"][0]["ops"]
    assert {cell["state"] for cell in cells} == {"native"}


@pytest.mark.slow
def test_the_c_tutorials_first_kernel_fails_as_it_says_and_its_second_is_profiled(
    opdock, c_template, c_library, tmp_path
):
    page, kernels = DOCS / "c-tutorial.md", (c_template / "kernels.c").read_text()
    wrong, entry, right = fenced(page, "c")
    before, table, after = kernels.partition("const kernel KERNELS[OPDOCK_OP_COUNT] = {\n")

    def with_kernel(kernel):
        library = c_library(c_template / "device.c", before + kernel + table + entry + after)
        return partial(opdock, OPDOCK_LIBRARIES=f"demo={library}")

    conform = [*next(x for x in opdock_commands(page) if "rms_norm" in x), "--layer=ops"]
    shown, (quoted,) = with_kernel(wrong)(*conform).stdout, fenced(page, "text")
    assert all(line in shown for line in quoted.splitlines() if "opdock-cases" not in line), shown
    run = with_kernel(right)
    assert run(*conform).returncode == 0
    model = write_model("llama", tmp_path / "model")
    shown = run("profile", model, "--device=demo", "--prompt=4", "--gen=1").stdout
    assert re.search(r"%  rms_norm$", shown, re.MULTILINE), shown
    assert "rms_norm is decomposed" not in shown


def test_the_example_of_opdock_testing_passes(demo, tmp_path):
    demo()
    (tmp_path / "test_models.py").write_text(fenced(DOCS / "testing.md", "python")[0])
    command = [sys.executable, "-m", "pytest", "-k", "llama or phi2", "test_models.py"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert " 2 passed" in shown, shown


@pytest.mark.parametrize("page", ["interface", "ops"])
def test_a_generated_page_is_current(page):
    generated = subprocess.check_output([sys.executable, DOCS / f"generate_{page}.py"], text=True)
    assert generated == (DOCS / f"{page}.md").read_text()


def links(page):
    """The file and the anchor of each link or image within the repository."""
    targets = (x.attrs.get("href") or x.attrs.get("src") for x in tokens(page))
    local = (x.partition("#") for x in targets if x and ":" not in x)
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, _, anchor in local]


def anchors(page):
    headings = (b for a, b in itertools.pairwise(tokens(page)) if a.type == "heading_open")
    return {re.sub(r"[^\w -]", "", x.content.lower()).replace(" ", "-") for x in headings}


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(DOCS.glob("*.md")) <= {target for target, _ in links(ROOT / "README.md")}
