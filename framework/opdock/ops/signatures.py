"""What a kernel gets for a built-in op, as its declaration's signatures tell it."""

import inspect
from typing import get_args

from opdock.ops.base import Op, Table
from opdock.tensor import Tensor


def attributes(op: Op) -> dict[str, type]:
    """Each attribute's name, with `int`, `float` or `str`."""
    spec = inspect.getfullargspec(op.reference)
    return {name: spec.annotations[name] for name in spec.kwonlyargs}


def arguments(op: Op) -> dict[str, list[str]]:
    """The names of its tables, inputs, outputs and attributes, less the sorts that it lacks."""
    hints = inspect.get_annotations(op.__call__)
    results = hints.pop("return")
    hints.pop("out", None)
    tables = [name for name, hint in hints.items() if hint == Table]
    tensors = [name for name, hint in hints.items() if Tensor in (hint, *get_args(hint))]
    parts = {
        "tables": tables,
        "inputs": [name for name in tensors if name not in tables],
        "outputs": {None: [], Tensor: ["out"]}.get(results, ["values", "indices"]),
        "attributes": list(attributes(op)),
    }
    return {part: names for part, names in parts.items() if names}


def aliases(op: Op) -> list[str]:
    """The names of the inputs that its output may be."""
    return [arguments(op)["inputs"][at] for at in op.in_place]
