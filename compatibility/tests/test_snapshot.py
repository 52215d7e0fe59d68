import pytest
from compatibility import SNAPSHOT, outline
from compatibility.changes import compare
from compatibility.surfaces import SURFACES


@pytest.mark.parametrize("name", SURFACES)
def test_the_snapshot_holds_and_is_current(name):
    promised = outline.parse((SNAPSHOT / f"{name}.txt").read_text("utf-8"))
    changes = compare(promised, SURFACES[name]())
    report = "".join(f"\n{change}" for change in changes)
    if any(change.breaks for change in changes):
        pytest.fail(f"a promise is broken; see docs/compatibility.md{report}", pytrace=False)
    if changes:
        pytest.fail(f"to promise these, run `python -m compatibility`{report}", pytrace=False)


def breaks(old, new):
    changes = compare(*(outline.parse(f"class C\n  kept\n  {x}".rstrip()) for x in (old, new)))
    assert changes
    return any(change.breaks for change in changes)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "def f(a: int) -> None"),
        ("", "overridable def f() -> None"),
        ("", "class D\n    abstract def f() -> None"),
        ("", "options\n    name [required]"),
        ("", "--flag = 1"),
        ("", "'cube', since 1.1"),
        ("def f(a: int) -> None", "def f(a: int, b: int = 0, *, c: str = '') -> None"),
        ("def f(a: int) -> None", "def f(a: int | None = None, **more: int) -> None"),
        ("def f(*, a: int) -> None", "def f(*, b: int = 0, a: int) -> None"),
        ("static def f(a: Literal['x']) -> C", "static def f(a: Literal['x', 'y']) -> C"),
        ("kind: Literal['x', 'y']", "kind: Literal['x', 'y', 'z']"),
    ],
)
def test_an_addition_is_no_break(old, new):
    assert not breaks(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def f() -> None", ""),
        ("def f() -> None", "def fg() -> None"),
        ("", "abstract def f() -> None"),
        ("", "name [required]"),
        ("a\n    b", "a\n    c"),
        ("", "'cube', since 1.0"),
        ("--flag = 1", "--flag = 2"),
        ("def f(a: int) -> None", "def f(a: int, *, b: int) -> None"),
        ("def f(a: int) -> None", "def f(b: int) -> None"),
        ("def f(a: int) -> None", "def f(*, a: int) -> None"),
        ("def f(a: int) -> None", "def f(a: int, /) -> None"),
        ("def f(a: int = 0) -> None", "def f(a: int = 1) -> None"),
        ("def f(a: int = 0) -> None", "def f(a: int) -> None"),
        ("def f(a: int = 0) -> None", "def f(b: int = 0, a: int = 0) -> None"),
        ("def f(*a: int) -> None", "def f(b: int = 0, *a: int) -> None"),
        ("def f(a: int | str) -> None", "def f(a: int) -> None"),
        ("def f() -> int", "def f() -> int | None"),
        ("overridable def f() -> None", "overridable def f(a: int = 0) -> None"),
        ("overridable def f() -> None", "abstract def f() -> None"),
        ("size: int", "size: int | None"),
        ("kind: Literal['x', 'y']", "kind: Literal['x', 'z']"),
        ("since: ClassVar[int] = 1", "since: ClassVar[int] = 2"),
    ],
)
def test_a_break_is_one(old, new):
    assert breaks(old, new)
