"""The numbers that opdock.h gives to ops and kinds, and the order of its attributes.

They follow from the ops' declarations. Each list is in the order of the interface versions that
added its entries, so a later release only appends to it.
"""

from collections.abc import Iterable
from typing import TypeVar

from opdock import ops
from opdock.ops import signatures

T = TypeVar("T")

OTHER_OP = 0
"""The id of every op that is not built in."""


def _oldest_first(dated: Iterable[tuple[tuple[int, int], T]]) -> list[T]:
    return list(dict.fromkeys(entry for _, entry in sorted(dated, key=lambda each: each[0])))


def _numbered(dated: Iterable[tuple[tuple[int, int], T]]) -> dict[T, int]:
    return {entry: number for number, entry in enumerate(_oldest_first(dated), 1)}


OPS = _numbered((op.since, op) for op in ops.ALL)
KINDS = _numbered(
    (op._version({name: kind}), kind)
    for op in ops.ALL
    for name, kinds in op.choices.items()
    for kind in kinds
)
ATTRIBUTES = dict(
    _oldest_first(
        (op._version({name: None}), (name, type_))
        for op in ops.ALL
        for name, type_ in signatures.attributes(op).items()
    )
)
"""The type of each attribute of any op."""
