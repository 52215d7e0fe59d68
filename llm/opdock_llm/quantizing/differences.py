"""Whether two builds of an architecture have the same settings in every part."""

from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import numpy as np

from opdock import Weight
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.layers import Scope
from opdock_llm.modeling.model_file import ModelFile

_OF_THE_FORM = ("pairs", "order", "generates")
"""These say how the rows of a weight are ordered, or whether a folder was saved with its head."""


def first_difference(original: Architecture, copy: Architecture) -> str | None:
    """A part's setting that `copy` does not share, in words. Weights are not compared."""
    ours, theirs = (dict(_settings(each, "model", set())) for each in (original, copy))
    for path in ours | theirs:
        if not _agree(old := ours.get(path), new := theirs.get(path)):
            values = "" if isinstance(old, np.ndarray) else f", being {new} and not {old}"
            return f"{path} would differ{values}"
    return None


def _agree(old: Any, new: Any) -> bool:
    if isinstance(old, float | np.ndarray) and new is not None:
        return np.shape(old) == np.shape(new) and np.allclose(old, new, rtol=1e-5, atol=1e-20)
    return np.array_equal(old, new)


def _settings(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, int | float | str | np.ndarray):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _settings(each, f"{path}[{key}]", seen)
    elif id(value) not in seen and not isinstance(value, Weight | Scope | ModelFile | type):
        seen.add(id(value))
        parts = getattr(value, "__dict__", {})
        if isinstance(value, FunctionType):  # Some parts are lambdas of others.
            cells = (cell.cell_contents for cell in value.__closure__ or ())
            parts = dict(zip(value.__code__.co_freevars, cells, strict=True))
        for name, each in parts.items():
            if not name.startswith("_") and name not in _OF_THE_FORM:
                yield from _settings(each, f"{path}.{name}", seen)
