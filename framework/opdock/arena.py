"""First-fit allocation within one block of memory."""

import bisect


class Arena:
    """Hands out ranges of `size` bytes, each starting at a multiple of `alignment`.

    It only does the bookkeeping, for an API that allows few allocations or makes them slowly.
    """

    def __init__(self, size: int, *, alignment: int = 1) -> None:
        self.used: int = 0
        """The bytes that are taken, with their padding."""
        self._alignment = alignment
        self._free = [(0, size)]
        self._stops: dict[int, int] = {}

    def take(self, size: int) -> int | None:
        """The start of the first free range of `size` bytes, if there is one."""
        size = max(size, 1)
        for index, (start, stop) in enumerate(self._free):
            if start + size <= stop:
                end = self._stops[start] = min(stop, start + size + -size % self._alignment)
                self._free[index : index + 1] = [(end, stop)] if end < stop else []
                self.used += end - start
                return start
        return None

    def give_back(self, start: int) -> None:
        """Free the range that `take` gave at `start`."""
        stop = self._stops.pop(start)
        self.used -= stop - start
        index = bisect.bisect(self._free, (start, stop))
        if index < len(self._free) and self._free[index][0] == stop:
            stop = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, stop))
