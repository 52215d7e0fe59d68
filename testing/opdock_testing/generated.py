"""A Llama of any size with random weights, as a GGUF file with no vocabulary."""

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from opdock import DType, Weight
from opdock.backend import Bytes
from opdock.dtypes import f32
from opdock_llm.files.encoders import encode
from opdock_llm.quantizing.mixes import Layout, Mix

_RUN, _DISTINCT_RUNS = 256, 1021
"""A matrix is drawn from so many runs of so many weights, and only those are ever quantized."""


class Sizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int


LLAMA_3_8B = Sizes(32, 4096, 14336, 32, 8, 128256, 8192)
SMALL = Sizes(2, 256, 256, 4, 2, 512, 4096)


def matrix(name: str, dtype: DType, rows: int, columns: int) -> Weight:
    """Normal values with a variance of `1 / columns`, made about as fast as memory is copied."""

    def source(start: int, stop: int) -> Bytes:
        runs = _runs(dtype, columns)
        rng = np.random.default_rng(list(name.encode()))
        picks = rng.integers(len(runs), size=(rows, dtype.nbytes(columns) // runs.shape[1]))
        return runs.take(picks[start:stop], axis=0).reshape(-1)

    return Weight(name, dtype, (rows, columns), source)


def weights(sizes: Sizes, file_type: str, *, pure: bool = False) -> list[Weight]:
    """The tensors, in llama-quantize's types for `file_type`, or if `pure`, all in its own."""
    width, kv = sizes.width, sizes.width // sizes.heads * sizes.kv_heads
    layer = {"attn_q": width, "attn_k": kv, "attn_v": kv, "attn_output": width}
    layer |= {"ffn_gate": sizes.hidden, "ffn_up": sizes.hidden, "ffn_down": width}
    shapes = dict.fromkeys(("token_embd", "output"), (sizes.vocabulary, width))
    norms = ["output_norm"]
    for at in range(sizes.layers):
        norms += f"blk.{at}.attn_norm", f"blk.{at}.ffn_norm"
        for name, rows in layer.items():
            shapes[f"blk.{at}.{name}"] = rows, sizes.hidden if name == "ffn_down" else width
    plain = [matrix(f"{name}.weight", f32, *shape) for name, shape in shapes.items()]
    layout = Layout(sizes.layers, 0, sizes.heads // sizes.kv_heads, is_70b=False)
    types = Mix(file_type=file_type, pure=pure).types(plain, layout)
    return [
        *(Weight.from_array(f"{name}.weight", np.ones(width)) for name in norms),
        *(matrix(x.name, types[x.name], *x.shape) for x in plain),
    ]


def write(path: Path, sizes: Sizes, tensors: list[Weight], *, sparse: bool = False) -> None:
    """A `sparse` file has a hole in place of the tensors' bytes, so it takes no time or disk."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(sizes.layers)
    writer.add_context_length(sizes.context)
    writer.add_embedding_length(sizes.width)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    for x in tensors:
        shape = *x.shape[:-1], x.dtype.nbytes(x.shape[-1])
        kind = gguf.GGMLQuantizationType(x.dtype.id)
        writer.add_tensor_info(x.name, shape, np.dtype(np.uint8), x.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for x in () if sparse else tensors:
        writer.write_tensor_data(x.read())
    writer.close()
    if sparse:
        parts = path.stat().st_size, *(x.nbytes for x in tensors)
        os.truncate(path, sum(writer.ggml_pad(size, writer.data_alignment) for size in parts))


@functools.cache
def _runs(dtype: DType, columns: int) -> Bytes:
    shape = _DISTINCT_RUNS, math.gcd(_RUN, columns)
    values = np.random.default_rng(0).standard_normal(shape, np.float32) * columns**-0.5
    return encode(dtype, values).reshape(_DISTINCT_RUNS, -1)
