"""`matmul` and `matmul_experts`, each by itself."""

from collections.abc import Iterator

from opdock.backend import Precision, Projection, Step, Supported
from opdock.dtypes import i32
from opdock_simt.planning import activations, matvec, tiles
from opdock_simt.runtime import Launch, Limits

KERNELS = activations.QUANTIZE, *matvec.KERNELS, *tiles.KERNELS
HOT = activations.QUANTIZE, *matvec.ALIGNED, *tiles.TILED


def terms(step: Step, limits: Limits) -> Supported:
    words = activations.words(step) + tiles.words(step, limits)
    if activations.int8(step):
        precision = Precision("int8", activations.BLOCK)
    else:
        precision = Precision("f16" if tiles.may_use_f16(step, limits) else "f32")
    return Supported(precision=precision, workspace=i32.nbytes(words))


def matmul(step: Step, limits: Limits) -> Iterator[Launch]:
    if activations.words(step):
        yield activations.quantize(step)
    a = activations.operand(step)
    if tiles.suits(step, limits):
        yield from tiles.launches([step], a, limits)
    else:
        yield from matvec.launches([Projection(step, None)], a, limits)
