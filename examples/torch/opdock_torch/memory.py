"""Buffers, and the tensors that views of them become."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock import OutOfMemoryError, dtypes
from opdock.backend import Buffer, Bytes, View

TYPES = {
    dtypes.f32: torch.float32,
    dtypes.f16: torch.float16,
    dtypes.bf16: torch.bfloat16,
    dtypes.i32: torch.int32,
}


class Memory(Buffer):
    def __init__(self, size: int) -> None:
        try:  # The size is rounded up to 4 bytes, or torch would not view them as f32.
            self.bytes = torch.empty(size + -size % 4, dtype=torch.uint8)
        except RuntimeError as error:
            raise OutOfMemoryError(str(error)) from error

    def write(self, offset: int, data: Bytes) -> None:
        self.bytes.numpy()[offset : offset + data.size] = data

    def read(self, offset: int, size: int) -> Bytes:
        return self.bytes.numpy()[offset : offset + size].copy()

    def close(self) -> None:
        del self.bytes


@dataclass(frozen=True)
class Q8:
    """Q8_0 values, with as much of a tensor's interface as the kernels need to read them."""

    blocks: Tensor  # uint8 [..., K / 32, 34]: an f16 scale, then 32 int8 quants

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.blocks.shape[:-2], self.blocks.shape[-2] * dtypes.q8_0.block)

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: Tensor) -> "Q8":
        return Q8(self.blocks[rows])

    def to(self, dtype: torch.dtype) -> Tensor:
        scales = self.blocks[..., :2].view(torch.float16)
        quants = self.blocks[..., 2:].view(torch.int8)
        return quants.float().mul_(scales).flatten(-2).to(dtype)


def bind(view: View) -> Tensor | Q8:
    """A tensor that shares the view's memory, so that storing to it stores to the buffer."""
    assert isinstance(view.buffer, Memory)
    if 0 in view.shape:  # Its offset and strides mean nothing.
        return torch.empty(view.shape, dtype=TYPES.get(view.dtype))
    if view.dtype == dtypes.q8_0:
        shape = (*view.shape[:-1], view.shape[-1] // view.dtype.block, view.dtype.block_bytes)
        return Q8(view.buffer.bytes.as_strided(shape, (*view.byte_strides, 1), view.offset))
    elements = view.buffer.bytes.view(TYPES[view.dtype])
    return elements.as_strided(view.shape, view.strides, view.offset // elements.itemsize)
