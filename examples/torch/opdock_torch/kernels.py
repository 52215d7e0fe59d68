"""The nine primitives, and the fused ops that torch has.

A kernel takes its op's tables (each a list of segments), inputs, outputs and attributes. An output
may be one of the inputs, so each kernel computes its whole result before it stores any.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from opdock_torch.memory import Q8

Table = Sequence[Tensor | Q8]

UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "neg": torch.neg,
    "abs": torch.abs,
    "relu": torch.relu,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "exp": torch.exp,
    "log": torch.log,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "softplus": functional.softplus,
    "erf": torch.erf,
}
BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "max": torch.maximum,
    "min": torch.minimum,
    "eq": torch.eq,
    "lt": torch.lt,
    "le": torch.le,
}

KERNELS: dict[str, Callable[..., None]] = {}


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Makes a function the kernel of the op that it is named for."""
    KERNELS[function.__name__] = function
    return function


def locate(table: Table, ids: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each segment: its index, a mask of the ids that fall in it, and their rows in it."""
    for index, segment in enumerate(table):
        start = index * len(table[0])
        chosen = (start <= ids) & (ids < start + len(segment))
        yield index, chosen, ids[chosen] - start


# The primitives, which every backend must have.


@kernel
def copy(x: Tensor | Q8, out: Tensor) -> None:
    out.copy_(x.to(out.dtype))


@kernel
def gather_rows(table: Table, ids: Tensor, out: Tensor) -> None:
    out.zero_()
    for index, chosen, rows in locate(table, ids):
        out[chosen] = table[index][rows].to(out.dtype)


@kernel
def scatter_rows(table: Sequence[Tensor], ids: Tensor, values: Tensor) -> None:
    for index, chosen, rows in locate(table, ids):
        table[index][rows] = values[chosen].to(table[index].dtype)


@kernel
def unary(x: Tensor, out: Tensor, kind: str) -> None:
    out.copy_(UNARY[kind](x))


@kernel
def binary(a: Tensor, b: Tensor, out: Tensor, kind: str) -> None:
    out.copy_(BINARY[kind](a, b))


@kernel
def where(condition: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
    out.copy_(torch.where(condition != 0, a, b))


@kernel
def reduce(x: Tensor, out: Tensor, kind: str) -> None:
    if kind == "sum":
        out.copy_(x.sum(-1, keepdim=True))
    elif x.numel():
        out.copy_(x.amax(-1, keepdim=True))
    else:
        out.fill_(-inf)


@kernel
def matmul(a: Tensor, b: Tensor | Q8, out: Tensor) -> None:
    out.copy_(a @ b.to(a.dtype).mT)


@kernel
def top_k(x: Tensor, values: Tensor, indices: Tensor, k: int) -> None:
    # `torch.topk` breaks ties in any order, and ranks NaN highest.
    ranked = x.masked_fill(x.isnan(), -inf).sort(descending=True, stable=True)
    values.copy_(ranked.values[..., :k])
    indices.copy_(ranked.indices[..., :k])


# Fused ops. The core decomposes those that are not here.


@kernel
def rms_norm(x: Tensor, weight: Tensor, out: Tensor, eps: float) -> None:
    out.copy_(functional.rms_norm(x, x.shape[-1:], weight, eps))


@kernel
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, eps: float) -> None:
    out.copy_(functional.layer_norm(x, x.shape[-1:], weight, bias, eps))


@kernel
def softmax(x: Tensor, out: Tensor) -> None:
    masked = x.isneginf().all(-1, keepdim=True)  # torch gives NaN for these rows.
    out.copy_(x.softmax(-1).masked_fill(masked, 0))


@kernel
def attention(
    keys: Table,
    values: Table,
    q: Tensor,
    pages: Tensor,
    spans: Tensor,
    out: Tensor,
    page_size: int,
    scale: float,
    softcap: float,  # Always 0: `supports` declines any other.
) -> None:
    """One call of torch's attention for each sequence, over the cells that its queries see."""
    out.zero_()
    positions = torch.arange(pages.shape[1] * page_size)
    for sequence, own_pages in enumerate(pages.long()):
        cells = own_pages[positions // page_size] * page_size + positions % page_size
        queries = spans[:, 0] == sequence
        sees = (spans[queries, 1:2] <= positions) & (positions < spans[queries, 2:3])
        sees &= (cells >= 0) & (cells < sum(map(len, keys)))
        seen = sees.any(0)
        # torch multiplies masked values by 0, so one query's NaN would spread to the others.
        k, v = (take(table, cells[seen]).nan_to_num(0, 0, 0) for table in (keys, values))
        query, key, value = (x.transpose(0, 1)[None] for x in (q[queries], k, v))  # [1, H, T, D]
        result = functional.scaled_dot_product_attention(
            query, key, value, attn_mask=sees[:, seen], scale=scale, enable_gqa=True
        )
        out[queries] = result[0].transpose(0, 1)


def take(table: Table, ids: Tensor) -> Tensor:
    """Some rows of a table, as a new f32 tensor."""
    out = torch.empty(len(ids), *table[0].shape[1:])
    gather_rows(table, ids, out)
    return out
