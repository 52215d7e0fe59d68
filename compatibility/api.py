"""Finds, with griffe, the changes that break the Python names which a release documented."""

import re
from dataclasses import dataclass
from pathlib import Path

import griffe

PACKAGES = {"opdock": "framework", "opdock_llm": "llm"}
"""Each package that the release made public, and the folder that holds it."""

_UPGRADE_TABLE = re.compile(
    r"^### Changes that may need a step from you$(.*?)(?=^#|\Z)", re.M | re.S
)
_UNPROMISED = {"__del__", "__init_subclass__", "__post_init__", "__repr__", "__str__"}


@dataclass(frozen=True)
class Break:
    names: tuple[str, ...]
    """What broke, such as `("Model.close",)`, or `("Model.load", "quant")` for a parameter."""
    what: str

    def is_recorded_in(self, changelog: str) -> bool:
        """Whether one row of the upgrade table under "Unreleased" has all the names as code."""
        unreleased = changelog.partition("\n## Unreleased\n")[2].partition("\n## ")[0]
        rows = "".join(_UPGRADE_TABLE.findall(unreleased)).splitlines()
        return any(all(f"`{name}`" in row for name in self.names) for row in rows)

    def __str__(self) -> str:
        return f"{', '.join(f'`{name}`' for name in self.names)}: {self.what}"


def find_breaks(release: Path, checkout: Path) -> list[Break]:
    """Compare two source trees. The first one's docs say which names count."""
    pages = [release / "README.md", *release.glob("docs/*.md")]
    documented = _documented_names("\n".join(page.read_text("utf-8") for page in pages))
    breaks = []
    for package, folder in PACKAGES.items():
        old, new = (
            griffe.load(package, search_paths=[tree / folder], allow_inspection=False)
            for tree in (release, checkout)
        )
        assert isinstance(old, griffe.Module)
        _hide_private(old, documented)
        breaks += [_described(x) for x in griffe.find_breaking_changes(old, new) if _matters(x)]
    return breaks


def _documented_names(docs: str) -> set[str]:
    """The words of the docs' code, and `Name(` for each name that is called or declared a class."""
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", docs, re.DOTALL))
    constructors = (f"{name}(" for name in re.findall(r"\bclass (\w+)", code))
    return {*re.findall(r"\w+", code), *re.findall(r"\w+\(", code), *constructors}


def _hide_private(scope: griffe.Object, documented: set[str]) -> None:
    """griffe would count every module and member without a leading underscore as public."""
    for name, member in scope.members.items():
        if isinstance(member, griffe.Alias):
            continue
        if member.is_module:
            member.public = name in (scope.exports or ()) or member.path == "opdock.hooks"
        elif scope.is_class and name == "__init__":
            member.public = f"{scope.name}(" in documented
        elif scope.is_class and name.endswith("__"):
            member.public = name not in _UNPROMISED
        elif scope.is_class:
            member.public = name in documented and not name.startswith("_")
        _hide_private(member, documented)


def _matters(breakage: griffe.Breakage) -> bool:
    """A default that tunes something is no promise, but one that turns something on or off is."""
    if breakage.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
        return {str(breakage.old_value.default), str(breakage.new_value.default)} == {
            "True",
            "False",
        }
    if breakage.kind is griffe.BreakageKind.CLASS_REMOVED_BASE:  # A base may change its module.
        assert isinstance(breakage.obj, griffe.Class)
        return not {*map(str, breakage.old_value)} <= {*map(str, breakage.obj.bases)}
    return True


def _described(breakage: griffe.Breakage) -> Break:
    parent, name = breakage.obj.parent, breakage.obj.name
    names = [f"{parent.name}.{name}" if parent is not None and parent.is_class else name]
    parameter = breakage.old_value or breakage.new_value
    if isinstance(parameter, griffe.Parameter):
        names.append(parameter.name)
    return Break(tuple(names), breakage.kind.value)
