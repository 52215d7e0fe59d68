"""The grids of the IQ types, laid out as codebooks.glsl reads them."""

import functools
import re

import numpy as np

from opdock import dtypes
from opdock.backend import Array, Bytes

_MACRO = re.compile(r"^#define OD_(\w+)\(\w+\)((?:.*\\\n)*.*)", re.MULTILINE)
_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


@functools.cache
def grid_bytes() -> Bytes:
    """The grids' bytes, from the header that the kernels of the other backends include."""
    macros = dict(_MACRO.findall(dtypes.HEADER.with_name("opdock_grids.h").read_text("utf-8")))

    def entries(grid: str, family: str, bits: int) -> Array:
        packed = np.array([int(x, 16) for x in re.findall(r"0x\w+", macros[f"{grid}_GRID"])])
        levels = np.array(re.findall(r"[?:] (-?\d+)", macros[f"{family}_LEVEL"]), int)
        codes: Array = packed[:, None] >> np.arange(0, 16, bits) & (1 << bits) - 1
        return levels[codes]

    iq1 = entries("iq1", "iq1", 2) + 1
    grids = [
        np.array([(first, second) for second in _IQ4_LEVELS for first in _IQ4_LEVELS]),
        *(entries(name, "iq2", 2) for name in ("iq2_xxs", "iq2_xs", "iq2_s")),
        *(entries(name, name, 4) for name in ("iq3_xxs", "iq3_s")),
        iq1[:, :4] | iq1[:, 4:] << 4,
    ]
    return np.concatenate(grids, axis=None).astype(np.uint8)
