"""A Llama with random weights, as a GGUF file with no vocabulary."""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from opdock import DType

PROMPT, CONTINUATION, WANTED = list(range(1, 129)), list(range(129, 133)), 16
"""The logits compared are those of the prompt's last `WANTED` tokens, and of each decode step."""

_DISTINCT_ROWS = 509
"""Of each matrix. The rest repeat them, so that a billion weights take seconds to make."""


class Sizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int


BILLION = Sizes(16, 2048, 8192, 32, 8, 128256)
SMALL = Sizes(2, 128, 256, 2, 1, 512)


def write(path: Path, sizes: Sizes, dtype: DType) -> None:
    rng, width = np.random.default_rng(0), sizes.width
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(sizes.layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e4)

    kv = width // sizes.heads * sizes.kv_heads
    layer = {"attn_q": width, "attn_k": kv, "attn_v": kv, "attn_output": width}
    layer |= {"ffn_gate": sizes.hidden, "ffn_up": sizes.hidden, "ffn_down": width}
    matrices, norms = {"token_embd": (sizes.vocabulary, width)}, ["output_norm"]
    for at in range(sizes.layers):
        norms += f"blk.{at}.attn_norm", f"blk.{at}.ffn_norm"
        for name, rows in layer.items():
            matrices[f"blk.{at}.{name}"] = rows, sizes.hidden if name == "ffn_down" else width

    kind, plain = gguf.GGMLQuantizationType[dtype.name.upper()], np.dtype(np.uint8)
    for name in norms:
        writer.add_tensor_info(f"{name}.weight", (width,), np.dtype(np.float32), 4 * width)
    for name, (rows, columns) in matrices.items():
        size = dtype.nbytes(columns)
        writer.add_tensor_info(f"{name}.weight", (rows, size), plain, rows * size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _ in norms:
        writer.write_tensor_data(np.ones(width, np.float32))
    for rows, columns in matrices.values():
        values = rng.standard_normal((_DISTINCT_ROWS, columns), np.float32) * columns**-0.5
        writer.write_tensor_data(np.resize(dtype.encode(values), (rows, dtype.nbytes(columns))))
    writer.close()
