"""The Python names that the release documented still work, or the changelog says how to upgrade."""

import ast
import inspect
import shutil
from dataclasses import fields

import pytest
from compatibility import ROOT
from compatibility.api import Break, find_breaks

from opdock_llm import Model
from opdock_llm.engine.sampling import Sampling


def test_every_break_is_in_the_changelog(released):
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    breaks = [x for x in find_breaks(released, ROOT) if not x.is_recorded_in(changelog)]
    if breaks:
        lines = "".join(f"\n{each}" for each in breaks)
        pytest.fail(f"undo these, or see docs/compatibility.md#breaking-a-promise{lines}", False)


EDITS = [
    # A file of the release, a text in it and its replacement, and what that breaks.
    ("framework/opdock/__init__.py", "import format_bytes", "import KIB", ("format_bytes",)),
    ("framework/opdock/backend.py", "def supports(", "def accepts(", ("Device.supports",)),
    (
        "framework/opdock/backend.py",
        "    max_buffer: int",
        "    most: int",
        ("DeviceInfo.max_buffer",),
    ),
    (
        "framework/opdock/hooks.py",
        "def opdock_commands(",
        "def opdock_verbs(",
        ("opdock_commands",),
    ),
    ("llm/opdock_llm/model.py", "def generate(", "def reply(", ("Model.generate",)),
    ("llm/opdock_llm/model.py", "  quant: str", "  dtype: str", ("Model.load", "quant")),
    (
        "llm/opdock_llm/tokenizer/tokenizer.py",
        "parse_special: bool = False",
        "parse_special: bool = True",
        ("Tokenizer.encode", "parse_special"),
    ),
    ("framework/opdock/scheduling/scheduler.py", "max_plans: int = 32", "max_plans: int = 8", None),
    ("llm/opdock_llm/engine/decoder.py", "class Decoder", "class ModelRunner", None),
]


def test_real_breaks_are_found_and_other_changes_are_not(released, tmp_path):
    edited = shutil.copytree(released, tmp_path / "edited")
    for name, old, new, _ in EDITS:
        source = (edited / name).read_text("utf-8")
        assert old in source, (name, old)
        (edited / name).write_text(source.replace(old, new), "utf-8")
    found = {each.names for each in find_breaks(released, edited)}
    assert found == {names for *_, names in EDITS if names}


@pytest.mark.parametrize(
    ("heading", "section", "row", "recorded"),
    [
        ("Unreleased", "Changes that may need a step from you", "`quant` of `Model.load`", True),
        ("Unreleased", "Changes that may need a step from you", "`Model.load`", False),
        ("Unreleased", "Added", "`quant` of `Model.load`", False),
        ("1.0.0", "Changes that may need a step from you", "`quant` of `Model.load`", False),
    ],
)
def test_only_a_new_upgrade_step_that_names_a_break_accepts_it(heading, section, row, recorded):
    changelog = f"# Changelog\n\n## {heading}\n\n### {section}\n\n| {row} is gone | Drop it |\n"
    assert Break(("Model.load", "quant"), "removed").is_recorded_in(changelog) == recorded


def test_generate_still_takes_each_keyword_of_the_release(released):
    """griffe cannot see them, since they now come from the fields of `Sampling`."""
    then = ast.parse((released / "llm/opdock_llm/model.py").read_text("utf-8"))
    (generate,) = (x for x in ast.walk(then) if getattr(x, "name", None) == "generate")
    now = {*inspect.signature(Model.generate).parameters, *(x.name for x in fields(Sampling))}
    assert {argument.arg for argument in generate.args.kwonlyargs} <= now
