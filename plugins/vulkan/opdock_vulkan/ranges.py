"""The free ranges of one block of memory."""

import bisect


class FreeRanges:
    def __init__(self, size: int) -> None:
        self.used = 0
        self._free = [(0, size)]

    def take(self, size: int) -> int | None:
        """The start of the first range that fits."""
        for index, (start, stop) in enumerate(self._free):
            if start + size <= stop:
                self._free[index : index + 1] = [(start + size, stop)] * (start + size < stop)
                self.used += size
                return start
        return None

    def give(self, start: int, size: int) -> None:
        self.used -= size
        index, stop = bisect.bisect(self._free, (start, start)), start + size
        if index < len(self._free) and self._free[index][0] == stop:
            stop = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, stop))
