"""The tensors that views of buffers become."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock import dtypes
from opdock.backend import NumpyBuffer, View

TYPES = {
    dtypes.f32: torch.float32,
    dtypes.f16: torch.float16,
    dtypes.bf16: torch.bfloat16,
    dtypes.i32: torch.int32,
}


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
    memory = torch.from_numpy(NumpyBuffer.bytes_of(view.buffer))
    if 0 in view.shape:  # Its offset and strides mean nothing.
        return torch.empty(view.shape, dtype=TYPES.get(view.dtype))
    if view.dtype == dtypes.q8_0:
        shape = (*view.shape[:-1], view.shape[-1] // view.dtype.block, view.dtype.block_bytes)
        return Q8(memory.as_strided(shape, (*view.byte_strides, 1), view.offset))
    elements = memory.view(TYPES[view.dtype])
    return elements.as_strided(view.shape, view.strides, view.offset // elements.itemsize)
