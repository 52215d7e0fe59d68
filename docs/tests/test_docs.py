import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1]
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{at}")
        for page in PAGES
        for at, code in enumerate(examples(page))
    ],
)
def test_examples_run(code, request):
    if "SmolLM2" in code:
        request.getfixturevalue("needs_cpu")
        request.getfixturevalue("smollm")
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code], check=True)


def test_the_example_backend_conforms(opdock, tmp_path):
    (tmp_path / "opdock_toy.py").write_text(examples(DOCS / "backends.md")[0])
    info = tmp_path / "opdock_toy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: opdock-toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opdock]\ntoy = opdock_toy\n")
    result = opdock("conform", "toy", "--profile", "quick", "--seed", 3)
    assert result.returncode == 0, result.stdout


def test_the_op_reference_is_current():
    generated = subprocess.check_output([sys.executable, DOCS / "generate_ops.py"], text=True)
    assert generated == (DOCS / "ops.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w/]+\.md)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]
