"""The packed layout of block weights, which `shaders/include/blocks.glsl` reads."""

from opdock import dtypes
from opdock.backend import BodiesFirst, Packing, Step, View
from opdock_vulkan.planning.tiles import PASS_DEPTH

# Q4_K and Q5_K have no rest, so the file's layout is already this one.
_REST_AT_START = (
    *("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"),
    *("iq1_s", "iq2_xxs", "iq2_s", "iq3_xxs"),
)
_REST_AT_END = "q2_k", "q3_k", "q6_k", "tq1_0", "tq2_0"

LAYOUT = BodiesFirst([*map(dtypes.named, _REST_AT_START)], [*map(dtypes.named, _REST_AT_END)])


def choose(step: Step, weight: View) -> Packing | None:
    """Rows that take several passes stay plain, since a packed row cannot be cut."""
    return LAYOUT.packing(step, weight) if weight.shape[-1] <= PASS_DEPTH else None
