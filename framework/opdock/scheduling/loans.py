"""State whose memory the host has borrowed. No run may use it until the last view is gone."""

import gc
import weakref
from collections.abc import Collection, Sequence

import numpy as np

from opdock.dlpack import ArrayBase
from opdock.dtypes import Array
from opdock.errors import InputError
from opdock.storage import State


class Loans(dict[weakref.ref[ArrayBase], State]):
    """Each borrowed state, by the base of all the arrays on its memory."""

    def lend(self, state: State, memory: Array) -> Array:
        # A view of `memory` would not do, since views of that view would skip it as their base.
        base = ArrayBase(memory.__array_interface__, memory)
        self[weakref.ref(base, self.pop)] = state
        return np.asarray(base)

    def check(self, used: Sequence[Collection[State]]) -> None:
        """Refuse a run that uses a borrowed state. `used` has the run's states on each device."""
        if self._among(used):
            gc.collect()  # A view may be alive only in a cycle of garbage.
        if borrowed := self._among(used):
            raise InputError(
                f"the plan cannot run while state {borrowed[0].name} is borrowed: first drop the "
                "array that `borrow` gave, with its views and the tensors made from it"
            )

    def _among(self, used: Sequence[Collection[State]]) -> list[State]:
        return [state for state in self.copy().values() if any(state in each for each in used)]
