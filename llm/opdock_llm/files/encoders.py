"""Quantizing to GGUF's block types. The `gguf` package does the simple ones, as llama.cpp would."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opdock import DType, dtypes
from opdock.dtypes import Array, Bytes
from opdock_llm.files.scale_search import (
    best_lines,
    best_scales,
    between,
    coded,
    groups_of,
    levels_at,
    refined,
)

_BLOCK = 256
_CHUNK = 1 << 17
"""How many values a thread takes at a time: few enough for its cache, and many for each call."""

_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], "f4")
"""The 16 levels of IQ4_NL and IQ4_XS."""
_IQ4_INDEX = np.searchsorted((_IQ4[1:] + _IQ4[:-1]) / 2, np.arange(-128, 128, 0.5), "right")
"""The nearest level's index, for each half unit from -128 on."""
_IQ4_NEAREST = _IQ4[_IQ4_INDEX]
_IQ4_REACHES = (*np.linspace(-140, -106, 10), *np.linspace(100, 124, 6))

_FALLBACKS = {"iq4_xs": "iq4_nl", "q2_k": "q4_0", "q3_k": "q4_0"}
_FALLBACKS |= {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def fitting(dtype: DType, row: int) -> DType:
    """`dtype`, or what llama.cpp takes in its place if its blocks do not divide such a row."""
    narrow = dtypes.named(_FALLBACKS.get(dtype.name, dtype.name))
    return next(x for x in (dtype, narrow, dtypes.f16) if row % x.block == 0)


def is_searched(dtype: DType) -> bool:
    """Whether its scales are searched for, which takes many times as long as rounding."""
    return dtype.name in _ENCODERS


def encode(dtype: DType, values: Array, threads: int = 1) -> Bytes:
    """The flat bytes of whole blocks of values. One too large for the type gives an infinity."""
    flat, data = values.reshape(-1), np.empty(dtype.nbytes(values.size), np.uint8)

    def fill(start: int) -> None:
        chunk = np.asarray(flat[start : start + _CHUNK], np.float32)
        with np.errstate(all="ignore"):
            part = np.hstack(own(chunk)) if own else dtype.encode(chunk)
        data[dtype.nbytes(start) :][: part.size] = part.reshape(-1)

    own, starts = _ENCODERS.get(dtype.name), range(0, flat.size, _CHUNK)
    if threads == 1 or len(starts) < 2:
        list(map(fill, starts))
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, starts))
    return data


def _q2_k(values: Array) -> list[Array]:
    units, scales, minima, levels = _with_minima(values, 16, highest=3, highest_code=15)
    return [scales | minima << 4, _packed(levels, 2, run=32), units]


def _q3_k(values: Array) -> list[Array]:
    unit, scales, levels = _centred(values, half=4, half_code=32)
    codes = _packed(scales, 4, run=8), _packed(scales >> 4, 2, run=4)
    return [_packed(levels >> 2, 1, run=32), _packed(levels, 2, run=32), *codes, unit]


def _q4_or_q5_k(values: Array, bits: int) -> list[Array]:
    units, scales, minima, levels = _with_minima(values, 32, (1 << bits) - 1, highest_code=63)
    # The first four codes of each kind have a byte, whose top bits belong to the last four.
    firsts = (x[:, :4] | x[:, 4:] >> 4 << 6 for x in (scales, minima))
    lasts = scales[:, 4:] & 15 | minima[:, 4:] << 4
    fifth_bits = [_packed(levels >> 4, 1, run=32)] if bits == 5 else []
    return [units, *firsts, lasts, *fifth_bits, _packed(levels, 4, run=32)]


def _q6_k(values: Array) -> list[Array]:
    unit, scales, levels = _centred(values, half=32, half_code=128)
    return [_packed(levels, 4, run=64), _packed(levels >> 4, 2, run=32), scales ^ 128, unit]


def _iq4_nl(values: Array) -> list[Array]:
    groups = groups_of(values, 32)
    scales = best_scales(groups, _nearest_iq4, _IQ4_REACHES).astype(np.float16)
    levels = levels_at(groups, _nearest_iq4, scales.astype(np.float32))
    return [scales[:, None].view(np.uint8), _packed(_iq4_indices(levels), 4, run=16)]


def _iq4_xs(values: Array) -> list[Array]:
    groups = groups_of(values, 32)
    scales = coded(best_scales(groups, _nearest_iq4, _IQ4_REACHES), _BLOCK // 32, -32, 31)
    (scales,), levels = refined(groups, _nearest_iq4, scales)
    codes, indices = _bytes(scales.codes + 32), _iq4_indices(levels).reshape(-1, _BLOCK)
    halves = _packed(codes >> 4, 2, run=1), _packed(codes, 4, run=1)
    return [scales.unit.view(np.uint8), *halves, _packed(indices, 4, run=16)]


_ENCODERS: dict[str, Callable[[Array], list[Array]]] = {
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": functools.partial(_q4_or_q5_k, bits=4),
    "q5_k": functools.partial(_q4_or_q5_k, bits=5),
    "q6_k": _q6_k,
    "iq4_nl": _iq4_nl,
    "iq4_xs": _iq4_xs,
}
"""Each gives the fields of its blocks in order, as `[blocks, field bytes]`."""

TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", *_ENCODERS)
"""The types that `encode` writes."""


def _centred(values: Array, half: int, half_code: int) -> tuple[Array, Array, Array]:
    """Groups of 16 with levels from `-half` on. Codes and levels are given counted from 0."""
    groups, rounding = groups_of(values, 16), between(-half, half - 1)
    reaches = -half + np.linspace(-0.9, 0.9 + half / 12, 12)
    scales = coded(best_scales(groups, rounding, reaches), _BLOCK // 16, -half_code, half_code - 1)
    (scales,), levels = refined(groups, rounding, scales)
    codes = _bytes(scales.codes + half_code)
    return scales.unit.view(np.uint8), codes, _bytes(levels + half).reshape(-1, _BLOCK)


def _with_minima(values: Array, size: int, highest: int, highest_code: int) -> tuple[Array, ...]:
    """The two f16 of each block, the codes of its groups' scales and minima, and its levels."""
    groups = groups_of(values, size)
    lines = best_lines(groups, highest, highest + np.linspace(-0.6 - highest / 30, 0.9, 12))
    parts = (coded(each, _BLOCK // size, 0, highest_code) for each in lines)
    (scales, minima), levels = refined(groups, between(0, highest), *parts)
    units = np.hstack([scales.unit, minima.unit]).view(np.uint8)
    return units, _bytes(scales.codes), _bytes(minima.codes), _bytes(levels).reshape(-1, _BLOCK)


def _nearest_iq4(values: Array) -> Array:
    values *= 2
    values += len(_IQ4_NEAREST) // 2
    return _IQ4_NEAREST.take(values.clip(0, len(_IQ4_NEAREST) - 1, out=values).astype(np.intp))


def _iq4_indices(levels: Array) -> Array:
    return _bytes(_IQ4_INDEX[(2 * levels).astype(np.intp) + len(_IQ4_INDEX) // 2])


def _bytes(numbers: Array) -> Array:
    return numbers.astype(np.uint8, order="C")


def _packed(numbers: Array, bits: int, run: int) -> Array:
    """The low `bits` of each number. Those that share a byte are `run` apart, lowest first."""
    lanes = (numbers & (1 << bits) - 1).reshape(len(numbers), -1, 8 // bits, run)
    shifted = (lanes[:, :, lane] << lane * bits for lane in range(8 // bits))
    packed: Array = functools.reduce(np.bitwise_or, shifted)
    return packed.reshape(len(numbers), -1)
