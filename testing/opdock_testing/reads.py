"""A device that counts what the host reads from it."""

from opdock.backend import Buffer, Bytes, Device, Purpose
from opdock.simulated import Wrapper


class Reads(Wrapper):
    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self.reads = self.bytes_read = 0

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        buffer = super().allocate(size, purpose)
        read = buffer.read

        def counted(offset: int, size: int) -> Bytes:
            self.reads += 1
            self.bytes_read += size
            return read(offset, size)

        buffer.read = counted  # type: ignore[method-assign]
        return buffer
