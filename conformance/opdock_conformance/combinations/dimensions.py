"""The dimensions of a case. They are declared here once, and an op's signature fits them to it."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opdock_conformance import values
from opdock_conformance.combinations import chains, scenarios, sizes
from opdock_conformance.combinations.covering import Dimension, Level, Levels, Space
from opdock_conformance.combinations.signatures import Signature, Slot, Variant
from opdock_conformance.combinations.sizer import Sizer
from opdock_conformance.combinations.sizes import IN_MODELS, Size, sizes_of
from opdock_conformance.drawing import BROADCAST, DENSE, LAYOUTS, OFFSETS, PERMUTED, TRANSPOSED
from opdock_conformance.operands import INPUT, OUTPUT, STATE, TEMPORARY, WEIGHT

VARIANT, SIZE = "the variant", "the size"
PLACE = Dimension("its place in that range", sizes.PLACES)
OTHER_AXES = Dimension("the other axes", sizes.MEANWHILE)
BATCH_AXES = Dimension("the batch axes", ("as few as needed", "as few as needed", "one", "two"))
VALUES = Dimension("the values", tuple(x for x in values.FLAVOURS if x != "patchy"))
CONSUMER = Dimension("the consumer", ("none", *chains.CONSUMERS))
POSITION = Dimension("the position", ("alone", scenarios.FIRST, scenarios.DEEP))
HISTORY = Dimension("the history", ("none", *scenarios.HISTORIES))
HANDLE = Dimension("the handle", ("the first", *scenarios.HANDLES))
THREAD = Dimension("the thread", ("the same", *["another for each stage"] * 2))
CIRCUMSTANCES = CONSUMER, POSITION, HISTORY, HANDLE, THREAD
"""What goes on around the call."""

_COSTLY = 4096
"""Past this extent, a row whose other axes are not tiny is run only for the sake of that pair."""

IN_PLACE = "that of "
"""With an operand's name, the buffer of an output that is written in its place."""


def layout_of(slot: str) -> str:
    return f"the layout of {slot}"


def offset_of(slot: str) -> str:
    return f"the offset of {slot}"


def buffer_of(slot: str) -> str:
    return f"the buffer of {slot}"


@dataclass(frozen=True)
class Row:
    """All that is decided of a case before Hypothesis fills in the rest."""

    levels: Levels
    extents: Mapping[str, int] | None = None
    """The extent of each axis, in place of those that the levels leave open."""


def name_of(variant: Variant) -> str:
    return " ".join(map(str, variant))


class Family:
    """The variants of an op that share a covering array, with their space.

    A device has other kernels for floats than for blocks, and may decline a whole family. So each
    family covers every combination by itself.
    """

    def __init__(self, signature: Signature, variants: Sequence[Variant]) -> None:
        self.signature = signature
        self.variants = {name_of(variant): variant for variant in variants}
        self.sizers = {name: Sizer(signature, each) for name, each in self.variants.items()}
        self.sizes = {
            size.name: size
            for size in sizes_of(signature)
            if any(sizer.can_be(size) for sizer in self.sizers.values())
        }
        self._slots = {
            name(slot): slot
            for slot in signature.slots
            for name in (layout_of, offset_of, buffer_of)
        }
        dimensions = [
            Dimension(VARIANT, tuple(self.variants)),
            Dimension(SIZE, tuple(self.sizes)),
            PLACE,
            OTHER_AXES,
            *[BATCH_AXES] * signature.has_batch,
            VALUES,
            *(Dimension(name, choice.levels) for name, choice in signature.choices.items()),
            *(x for name, slot in signature.slots.items() for x in self._of_slot(name, slot)),
            # An array is no longer for this, and more of its rows are cheap.
            *(each.padded(max(len(variants), len(CONSUMER.levels))) for each in CIRCUMSTANCES),
        ]
        self.plain = {each.name: each.plain for each in dimensions}
        self.space = Space(dimensions, self._clash, self._costly)

    def is_long(self, levels: Levels) -> bool:
        return self.sizes[levels[SIZE]].long

    def near_a_model(self, rng: random.Random) -> Iterator[Levels]:
        """Rows that are a model's step in all but one operand's layout or offset.

        A fast path checks most of what it assumes. Pairs alone would seldom leave the rest as is.
        """
        for level in self.space.levels:
            if level[0] in self._slots and level[0] != buffer_of(self._slots[level[0]]):
                for phase in IN_MODELS * 2 if level[1] != self.plain[level[0]] else ():
                    given = {SIZE: sizes.NO_LIMIT.name, OTHER_AXES.name: phase}
                    given |= {x.name: x.plain for x in CIRCUMSTANCES if x is not CONSUMER}
                    given |= {name: self.plain[name] for name in self._slots}
                    yield {**self.space.complete(given, rng.choice), level[0]: level[1]}

    def any_levels(
        self, given: Levels, pick: Callable[[Sequence[str]], str], *, long: bool
    ) -> Levels:
        """A random row with the `given` levels. `long` says whether its size is a long one."""
        if SIZE not in given:
            names = [
                name for name, size in self.sizes.items() if size.long == long and not size.alone
            ]
            names = [name for name in names if self.space.allows([*given.items(), (SIZE, name)])]
            given = {**given, SIZE: pick(names)}
        return self.space.complete(given, pick)

    def _of_slot(self, name: str, slot: Slot) -> Iterator[Dimension]:
        dtype = slot.type_in(next(iter(self.variants.values())))
        lacks = {
            *[TRANSPOSED] * (slot.rank < 2 or dtype.block > 1),
            *[PERMUTED] * (slot.rank < 3 and not slot.has_batch),
            *[BROADCAST] * (not slot.repeats),
        }
        yield Dimension(layout_of(name), (DENSE, DENSE, *(x for x in LAYOUTS if x not in lacks)))
        yield Dimension(offset_of(name), (OFFSETS[0], *OFFSETS))
        buffers = {
            "input": (STATE, STATE, INPUT, TEMPORARY),
            "weight": (WEIGHT, WEIGHT, STATE, INPUT, TEMPORARY) if dtype.block == 1 else (WEIGHT,),
            "table": (WEIGHT, WEIGHT, STATE) if dtype not in values.OTHER_BLOCKS else (WEIGHT,),
            "state": (STATE,),
            "output": (STATE, STATE, TEMPORARY, OUTPUT, *(IN_PLACE + x for x in slot.in_place_of)),
        }
        yield Dimension(buffer_of(name), buffers[slot.role])

    def _clash(self, first: Level, second: Level) -> bool:
        (dimension, level), (other, other_level) = first, second
        if dimension == VARIANT:
            if other == SIZE:
                size = self.sizes[other_level]
                is_crowded_out = size.alone and level != self.plain[VARIANT]
                return is_crowded_out or not self.sizers[level].can_be(size)
            return other in self._slots and self._wrong_type(self.variants[level], *second)
        if dimension == SIZE:
            return self._wrong_size(self.sizes[level], *second)
        if dimension == OTHER_AXES.name:
            return level in IN_MODELS and self._in_no_model(*second)
        if dimension in self._slots and other_level.startswith(IN_PLACE):
            if (slot := self._slots[dimension]) == self._slots[other]:
                return level not in (DENSE, OFFSETS[0])  # It has the layout of the operand.
            return other_level == IN_PLACE + slot and level in (BROADCAST, INPUT, WEIGHT)
        return False

    def _costly(self, first: Level, second: Level) -> bool:
        is_wide = second[0] == OTHER_AXES.name and second[1] != sizes.TINY
        return first[0] == SIZE and self.sizes[first[1]].least > _COSTLY and is_wide

    def _wrong_type(self, variant: Variant, dimension: str, level: str) -> bool:
        slots = self.signature.slots
        dtype = slots[self._slots[dimension]].type_in(variant)
        if level.startswith(IN_PLACE):
            return dtype is not slots[level.removeprefix(IN_PLACE)].type_in(variant)
        return level in (INPUT, TEMPORARY, OUTPUT) and dtype.numpy is None

    def _wrong_size(self, size: Size, dimension: str, level: str) -> bool:
        if size.alone:
            return level != self.plain[dimension]
        if dimension == OTHER_AXES.name:
            if level == sizes.DECODE:
                axes = self.signature.all_axes
                return any(axes[x].tokens and y.start > 1 << 8 for x, y in size.bands.items())
            return size.long and level in (sizes.ANY, sizes.TILES)  # They have no room to vary.
        if dimension in (HISTORY.name, HANDLE.name):  # Most of these run a case several times over.
            return level != self.plain[dimension] and size.long
        if dimension == CONSUMER.name:
            return level != "none" and not any(x.is_modest(size) for x in self.sizers.values())
        if choice := self.signature.choices.get(dimension):
            limits = choice.limits.get(level, {})
            return any(
                not sizer.options(size, axis, [limits[axis]])
                for axis in size.bands.keys() & limits.keys()
                for sizer in self.sizers.values()
            )
        return False

    def _in_no_model(self, dimension: str, level: str) -> bool:
        if choice := self.signature.choices.get(dimension):
            return level not in choice.levels[: choice.in_models]
        if (slot := self._slots.get(dimension)) is None:
            return False
        if dimension == buffer_of(slot):
            return self.signature.slots[slot].role == "weight" and level != WEIGHT
        return level not in (DENSE, OFFSETS[0])
