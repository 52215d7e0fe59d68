"""First-fit allocation within one block of memory."""

from opdock.free_list import FreeList


class Arena:
    """Hands out ranges of `size` bytes, each starting at a multiple of `alignment`.

    It only does the bookkeeping, for an API that allows few allocations or makes them slowly.
    """

    def __init__(self, size: int, *, alignment: int = 1) -> None:
        self.used: int = 0
        """The bytes that are taken, with their padding."""
        self._alignment = alignment
        self._free = FreeList()
        self._free.add(range(size))
        self._taken: dict[int, range] = {}

    def take(self, size: int) -> int | None:
        """The start of the first free range of `size` bytes, if there is one."""
        if (taken := self._free.take(max(size, 1), self._alignment)) is None:
            return None
        self._taken[taken.start] = taken
        self.used += taken.stop - taken.start
        return taken.start

    def give_back(self, start: int) -> None:
        """Free the range that `take` gave at `start`."""
        freed = self._taken.pop(start)
        self.used -= freed.stop - freed.start
        self._free.add(freed)
