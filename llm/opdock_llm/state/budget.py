"""How many bytes the state may take, on the device and on the host."""

import bisect
from collections import abc

from opdock import OutOfMemoryError, format_bytes
from opdock.backend import DeviceInfo
from opdock_llm.limits import ALL_FREE, Limits
from opdock_llm.state.pools import KeyValuePool, Pool

SEGMENTS = 32
"""About how many make up the budget. Each new one costs new plans."""

_SAFE_SHARE = 0.8
"""Of the memory that is free beside the model."""
_DEFAULT_CONTEXTS, _DEFAULT_BYTES, _DEFAULT_CACHE_RAM = 8, 1 << 30, 8 << 30


class Budget:
    """Works out both amounts from the user's `limits`, for any size of the rest of the model."""

    def __init__(
        self,
        pools: abc.Sequence[Pool],
        context: int,
        limits: Limits,
        devices: abc.Sequence[DeviceInfo],
    ) -> None:
        self._pools, self._context, self._limits, self._info = pools, context, limits, devices[0]
        self._host_free = next((info.free_memory for info in devices if info.host_memory), 0)
        tokens = limits.context or (None if limits.fit else context)
        self.tokens = tokens and min(tokens, limits.parallel * context)
        """Those that the running requests must have room for together, if any were asked for."""

    def beside(self, model_bytes: int, least: int = 0) -> tuple[int, int]:
        """The bytes of the device's pools, and of the host memory to which idle pages move."""
        spare = max(self._info.free_memory - model_bytes, 0)
        safe = int(_SAFE_SHARE * spare)
        live = self._insisted()
        if live is None:
            live = max(least, min(safe, self._preferred(safe)))
        if self._info.host_memory:  # Nothing needs to move, so the pools take that room too.
            return live + self._idle(live, max(safe - live, 0)), 0
        return live, self._idle(live, int(_SAFE_SHARE * self._host_free))

    def check(self, budget: int, model_bytes: int) -> None:
        """Refuse a budget that does not fit beside the model, and name one that would."""
        spare = max(self._info.free_memory - model_bytes, 0)
        if budget <= spare:
            return
        safe, asked = int(_SAFE_SHARE * spare), f"a state budget of {format_bytes(budget)}"
        advice = f"; --state-budget {safe >> 20} would fit" if safe >> 20 else ""
        if self.tokens and self._limits.state_budget is None:
            asked = f"a context of {self.tokens:,} tokens, which takes {format_bytes(budget)},"
            most = bisect.bisect_right(range(1, self.tokens), safe, key=self.for_tokens)
            advice = f"; -c {most} would fit" if most else ""
        raise OutOfMemoryError(
            f"{asked} does not fit: beside the model's {format_bytes(model_bytes)}, "
            f"{format_bytes(spare)} is free on {self._info.name}{advice}"
        )

    def for_tokens(self, tokens: int) -> int:
        """A budget for this many tokens, however the running requests divide them."""
        sequences, longest = self._limits.parallel, min(tokens, self._context)

        def pages(pool: Pool) -> int:
            if not isinstance(pool, KeyValuePool):
                return 2 * sequences  # Each has a state, and the checkpoint that it resumed from.
            whole = -(-tokens // pool.cells) + sequences - 1
            return min(whole, sequences * pool.peak(longest) + self._limits.chunk // pool.cells)

        return self._covering(pages)

    def _covering(self, pages: abc.Callable[[Pool], int]) -> int:
        """A budget that holds these pages, whatever the size of its own segments."""
        total = sum(pages(pool) * pool.page_bytes for pool in self._pools)
        return -(-total * SEGMENTS // max(1, SEGMENTS - len(self._pools)))

    def _insisted(self) -> int | None:
        if (budget := self._limits.state_budget) is not None:
            return None if budget == ALL_FREE else budget
        return self.for_tokens(self.tokens) if self.tokens else None

    def _preferred(self, safe: int) -> int:
        if self._limits.state_budget == ALL_FREE:
            return safe
        one = self._covering(lambda pool: pool.peak(self._context))
        if self._limits.cache_ram and self._info.host_memory:
            return one  # The user has said how much more there may be.
        return max(one, min(_DEFAULT_CONTEXTS * one, _DEFAULT_BYTES))

    def _idle(self, live: int, safe: int) -> int:
        wanted = self._limits.cache_ram
        if wanted is None:
            wanted = min(live, _DEFAULT_CACHE_RAM) if self._limits.state_budget is None else 0
        return safe if wanted == ALL_FREE else min(wanted, safe)
