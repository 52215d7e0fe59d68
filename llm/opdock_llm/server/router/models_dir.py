"""Finds the models in `--models-dir`, which is laid out as for llama-server."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from opdock import InputError
from opdock_llm.architectures.vision.projectors import has_tower
from opdock_llm.files.folder import INDEX, SINGLE, Folder, read_folder
from opdock_llm.files.gguf import GgufFile
from opdock_llm.files.gguf_header import HEAD_BYTES, leading_metadata
from opdock_llm.modeling.architecture import family_of
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.server.errors import log

_NO_MODEL = re.compile(
    r"mmproj|^(mtp-|dspark-|dflash-|imatrix)|\.imatrix\.|-(?!00001)\d{5}-of-\d{5}\."
)
"""Vision towers, drafters, importance matrices, and all but the first shard."""


class Found(NamedTuple):
    model: Path
    mmproj: Path | None = None
    drafter: Path | None = None


class Traits(NamedTuple):
    has_tower: bool = False
    generates: bool = True


def scan(folder: Path) -> dict[str, Found]:
    """Each GGUF file by its name without `.gguf`, and each subfolder with a model by its own."""
    try:
        paths = _visible(folder.absolute())
    except OSError as error:
        raise InputError(f"--models-dir {folder}: {error.strerror}") from None
    models = {x.stem: Found(x) for x in _ggufs(paths) if not _NO_MODEL.search(x.name)}
    for path in paths:
        try:
            found = _model_in(path) if path.is_dir() else None
        except OSError as error:
            log.warning("note: %s is left out: %s", path, error.strerror)
            continue
        if found and models.setdefault(path.name, found) is not found:
            log.warning("note: %s is left out, as a file beside it has its name", path)
    return models


def traits_of(model: Path) -> Traits:
    """What a folder's or a file's settings tell. It reads no vocabulary or weights."""
    file: GgufFile | Folder
    traits = Traits()
    with contextlib.suppress(InputError, OSError):
        if model.is_file():
            with model.open("rb") as stream:
                file = GgufFile(model, leading_metadata(stream.read(HEAD_BYTES)), {})
        else:
            file = read_folder(model, weights=False)
        traits = Traits(has_tower(file))
        return traits._replace(generates=family_of(ModelFile(file)).generates)
    return traits


def _model_in(folder: Path) -> Found | None:
    files = _ggufs(_visible(folder))
    if not (models := [x for x in files if not _NO_MODEL.search(x.name)]):
        return Found(folder) if any((folder / x).exists() for x in (SINGLE, INDEX)) else None
    model = min(models, key=lambda x: "-00001-of-" not in x.name)
    if len(models) > 1:
        log.warning(
            "note: %s has %d models, and only %s is served", folder, len(models), model.name
        )
    mmproj = next((x for x in files if "mmproj" in x.name), None)
    return Found(model, mmproj, next((x for x in files if x.name.startswith("mtp-")), None))


def _visible(folder: Path) -> list[Path]:
    """On some disks macOS leaves a `._NAME.gguf` beside each file."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _ggufs(paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() == ".gguf" and path.is_file()]
