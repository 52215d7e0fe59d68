"""Writes a new plugin from the files in `template/` or `template_c/`."""

import re
from contextlib import ExitStack
from pathlib import Path

from opdock import InputError, dtypes, installed
from opdock_conformance.options import Language

_PYTHON, _C = Path(__file__).with_name("template"), Path(__file__).with_name("template_c")
_HEADER = dtypes.HEADER.with_name("opdock.h")
_PLACEHOLDER = "example"
_NAME = re.compile(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*")
_LONGEST_NAME = 40


def write_plugin(name: str, folder: Path, language: Language = Language.PYTHON) -> list[Path]:
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise InputError(
            f"{name!r:.60} cannot name a backend: use up to {_LONGEST_NAME} lower-case letters and "
            "digits, with single - or _ between them, starting with a letter"
        )
    registry = installed()
    taken = {*registry.plugins, *(listing.backend for listing in registry.listings())}
    if name in taken and not registry.plugins.get(name, "").startswith(f"opdock-{name} "):
        raise InputError(f"an installed plugin or backend is already named {name!r}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and is not an empty folder")

    def renamed(text: str) -> str:
        def fill(match: re.Match[str]) -> str:
            return match[1] + name.replace("-", "_") if match[1] else name

        return re.sub(f"(opdock_)?{_PLACEHOLDER}", fill, text)

    is_c = language is Language.C
    paths = [*_C.iterdir(), *_PYTHON.glob("test_*.py")] if is_c else _PYTHON.iterdir()
    sources = filter(Path.is_file, sorted(paths, key=lambda path: path.name))
    texts = {folder / renamed(x.name): renamed(x.read_text("utf-8")) for x in sources}
    if is_c:
        # A build has no opdock to ask, and the copy fixes the version that the plugin is for.
        texts[folder / _HEADER.name] = _HEADER.read_text("utf-8")
    try:
        _create_all(folder, texts)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None
    return list(texts)


def _create_all(folder: Path, texts: dict[Path, str]) -> None:
    """Create all the files or none, so that the command can be run again. It replaces no file."""
    with ExitStack() as undo:
        if not folder.exists():
            folder.mkdir()
            undo.callback(folder.rmdir)
        for path, text in texts.items():
            with path.open("x", encoding="utf-8", newline="\n") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()
