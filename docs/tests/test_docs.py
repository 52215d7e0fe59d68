import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1]
TUTORIAL = DOCS / "tutorial.md"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{at}")
        for page in PAGES
        for at, code in enumerate(examples(page))
        if page != TUTORIAL and "opdock_conform(" not in code
    ],
)
def test_examples_run(code, request):
    if "SmolLM2" in code:
        request.getfixturevalue("needs_cpu")
        request.getfixturevalue("smollm")
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code], check=True)


def test_the_tutorials_first_kernel_fails_as_it_says_and_its_second_passes(opdock, demo, tmp_path):
    wrong, right = examples(TUTORIAL)
    conform = "conform", "demo", "--op", "rms_norm", "--profile", "quick", "--seed", 1
    demo(wrong)
    shown = opdock(*conform).stdout
    quoted = re.search(r"```text\n(FAIL.*?)```", TUTORIAL.read_text("utf-8"), re.DOTALL)[1]
    assert all(line in shown for line in quoted.splitlines() if "opdock-cases" not in line), shown
    demo(right)
    assert opdock(*conform, "--json", "report.json").returncode == 0
    cells = json.loads((tmp_path / "report.json").read_text())["devices"][0]["ops"]
    assert {cell["state"] for cell in cells} == {"native"}


@pytest.mark.parametrize("page", ["interface", "ops"])
def test_a_generated_page_is_current(page):
    generated = subprocess.check_output([sys.executable, DOCS / f"generate_{page}.py"], text=True)
    assert generated == (DOCS / f"{page}.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w/]+\.md)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]
