"""Which of a repository's GGUF files `-hf USER/REPO:QUANT` means, by llama.cpp's rules."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from opdock_llm.files.gguf import shard_names

PROJECTOR, DRAFTING_HEAD = "mmproj", "mtp-"
"""What the names of a model's companions contain."""

_NO_MODEL = (PROJECTOR, DRAFTING_HEAD, "dflash-", "eagle3-", "dspark-")
_MATRIX = re.compile(r"^imatrix|[._-]imatrix\.gguf$")
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_TAG = re.compile(r"[-.](\w+)(-\d{5}-of-\d{5})?\.gguf$")


def models_among(files: Iterable[str]) -> list[str]:
    """The GGUF files that are models. A split one goes by the name of its first shard."""

    def is_model(name: str) -> bool:
        # Some publishers put "imatrix" in the name of each model that was made with one.
        matrix = _MATRIX.search(name) and not re.search(r"Q\d", name, re.IGNORECASE)
        return name.endswith(".gguf") and not matrix and not any(x in name for x in _NO_MODEL)

    return sorted({shard_names(x)[0] for x in files if is_model(PurePosixPath(x).name)})


def best_model(models: list[str], quant: str) -> str | None:
    """The first with `quant` as a whole word. With none, Q4_K_M, else Q8_0, else the first."""
    for each in [quant] if quant else _DEFAULT_QUANTS:
        word = re.compile(rf"(^|[-./]){re.escape(each)}[.-]", re.IGNORECASE)
        if found := next(filter(word.search, models), None):
            return found
    return None if quant else next(iter(models), None)


def best_companion(files: Iterable[str], model: str, kind: str, quant: str = "") -> str | None:
    """The one in the nearest folder above the model, then with `quant`, then nearest in bits."""
    bits, folders = _bits(f"-{quant}.gguf" if quant else model), PurePosixPath(model).parents

    def rank(name: str) -> tuple[int, bool, int, str]:
        exact = bool(quant) and f"-{quant}.".upper() in name.upper()
        return -name.count("/"), not exact, abs(_bits(name) - bits), name

    named = (x for x in files if x.endswith(".gguf") and kind in PurePosixPath(x).name)
    above = (x for x in named if PurePosixPath(x).parent in (*folders, PurePosixPath()))
    return min(above, key=rank, default=None)


def _bits(name: str) -> int:
    """4 for Q4_K_M, 16 for BF16, and 0 for a name with no type."""
    number = (tag := _TAG.search(name)) and re.search(r"\d+", tag[1])
    return int(number[0]) if number else 0
