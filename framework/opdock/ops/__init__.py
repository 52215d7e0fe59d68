"""The ops. Each is a callable that adds a call to its operands' graph, and returns the result."""

from opdock.errors import InputError
from opdock.ops.base import Op, Table
from opdock.ops.elementwise import binary, unary, where
from opdock.ops.experts import matmul_experts
from opdock.ops.movement import copy, gather_rows, scatter_rows
from opdock.ops.norms import layer_norm, rms_norm
from opdock.ops.paged_attention import attention
from opdock.ops.recurrent import causal_conv1d, gated_delta
from opdock.ops.reductions import matmul, reduce, top_k
from opdock.ops.rowwise import glu, rope, softmax
from opdock.ops.sharding import ShardAxis, Sharding

__all__ = [
    "ALL",
    "Op",
    "ShardAxis",
    "Sharding",
    "Table",
    "attention",
    "binary",
    "causal_conv1d",
    "copy",
    "gated_delta",
    "gather_rows",
    "glu",
    "layer_norm",
    "matmul",
    "matmul_experts",
    "named",
    "reduce",
    "rms_norm",
    "rope",
    "scatter_rows",
    "softmax",
    "top_k",
    "unary",
    "where",
]

ALL: tuple[Op, ...] = (
    *(copy, gather_rows, scatter_rows, unary, binary, where, reduce, matmul, top_k),
    *(rms_norm, layer_norm, softmax, glu, rope, attention),
    *(matmul_experts, causal_conv1d, gated_delta),
)


def named(name: str) -> Op:
    for op in ALL:
        if op.name == name:
            return op
    raise InputError(f"unknown op {name!r}; the ops are {', '.join(op.name for op in ALL)}")
