"""Runs a small step through every kernel on `opencl`, and holds each result to the op's bound.

It is a script so that Oclgrind can run it. Each operand fills a buffer of its own, so that any
stray access is out of bounds. Tables span several windows, grids are cut into several launches,
and attention is split as on a large GPU.

    samples.py [--only KERNEL] [--replace OLD NEW]
"""

import argparse
import math
from contextlib import ExitStack, closing
from dataclasses import replace

import fused_samples
import numpy as np

from opdock import open_device, ops
from opdock.backend import Step, View
from opdock.dtypes import f16, f32, i32, q4_0, q8_0
from opdock_simt import planning
from opdock_simt.packing import packable
from opdock_simt.planning.arguments import SEGMENTS
from opdock_simt.source import Kernel, grid_types, readable_types

rng = np.random.default_rng(0)


def floats(*shape, dtype=f32):
    if dtype.block == 1:
        return dtype, dtype.encode(rng.standard_normal(shape))
    # Any bytes are a block, and with these two bits of each clear its scales are small and finite.
    size = (*shape[:-1], dtype.nbytes(shape[-1]))
    return dtype, rng.integers(256, size=size, dtype=np.uint8) & 0b10111101 | 0b00100000


def given(values, dtype=i32):
    return dtype, dtype.encode(values)


def whole(operand):
    """A whole weight, which the device may pack."""
    return *operand, "weight"


def table(operand, rows):
    dtype, data, *role = operand
    return [(dtype, data[at : at + rows], *role) for at in range(0, len(data), rows)]


def elementwise():
    x = floats(3, 37)
    yield ops.unary, [], [x], [(f32, 3, 37)], {"kind": "gelu"}
    yield ops.where, [], [given(rng.integers(2, size=(3, 37))), x, x], [(f32, 3, 37)], {}
    yield ops.copy, [], [x], [(f16, 3, 37)], {}
    for dtype in readable_types()[1:]:
        yield ops.copy, [], [floats(1, 256, dtype=dtype)], [(f32, 1, 256)], {}


def movement():
    ids = given([35, -1, 0, 17, 37, 36])
    rows = table(floats(37, 2, 32, dtype=q8_0), 2)
    yield ops.gather_rows, [rows], [ids], [(f32, 6, 2, 32)], {}
    for dtype in (x for x in readable_types() if packable(x) or x in grid_types()):
        rows = table(whole(floats(37, 3 * dtype.block, dtype=dtype)), 19)
        yield ops.gather_rows, [rows], [ids], [(f32, 6, 3 * dtype.block)], {}
    for dtype in f32, q8_0, q4_0:
        exact = given(dtype.decode(dtype.encode(rng.standard_normal((6, 32)))), f32)
        yield ops.scatter_rows, [table(floats(37, 32, dtype=dtype), 2)], [ids, exact], [], {}


def rows():
    x, vector, turns = floats(2, 533), floats(533), floats(2, 3)
    for kind in ops.reduce.kinds:
        yield ops.reduce, [], [x], [(f32, 2, 1)], {"kind": kind}
    yield ops.rms_norm, [], [x, vector], [(f32, 2, 533)], {"eps": 1e-5}
    yield ops.layer_norm, [], [x, vector, vector], [(f32, 2, 533)], {"eps": 1e-5}
    yield ops.softmax, [], [x], [(f32, 2, 533)], {}
    yield ops.top_k, [], [x], [(f32, 2, 3), (i32, 2, 3)], {"k": 3}
    ties = given(
        rng.integers(40, size=(1, 4100)), f32
    )  # One sifted span, and one too short for it.
    yield ops.top_k, [], [ties], [(f32, 1, 9), (i32, 1, 9)], {"k": 9}
    yield ops.rope, [], [floats(2, 3, 9), turns, turns], [(f32, 2, 3, 9)], {"pairs": "halves"}


def matmuls():
    for dtype in readable_types()[1:]:
        depth = {1: 43, 32: 96, 64: 192, 256: 256}[dtype.block]
        weights = floats(3, depth, dtype=dtype)
        aligned = whole(weights if dtype.block > 1 else floats(3, 40, dtype=dtype))
        for count in 1, 2, 9:
            for each in weights, aligned:
                x = floats(count, each[1].shape[1] // dtype.block_bytes * dtype.block)
                yield ops.matmul, [], [x, each], [(f32, count, 3)], {}
    long = [floats(1, 4128), whole(floats(3, 4128, dtype=q8_0))]
    yield ops.matmul, [], long, [(f32, 1, 3)], {}
    split = [floats(9, 1056), whole(floats(5, 1056, dtype=q8_0))]
    yield ops.matmul, [], split, [(f32, 9, 5)], {}
    experts = table(whole(floats(SEGMENTS + 1, 3, 32, dtype=q4_0)), 1)
    for tokens, named in (2, [-1, 0, SEGMENTS, 5]), (40, [-1, *[3] * 30, SEGMENTS]):
        inputs = [floats(tokens, 2, 32), given(np.resize(named, (tokens, 2)))]
        yield ops.matmul_experts, [experts], inputs, [(f32, tokens, 2, 3)], {}


def attention():
    def sample(spans, pages, width, dtype, segment, heads=2):
        keys = table(floats(72, 1, 32, dtype=dtype), segment)
        values = table(floats(72, 1, width, dtype=dtype if width % 32 == 0 else f16), segment)
        inputs = [floats(len(spans), heads, 32), given(pages), given(spans), floats(heads)]
        attrs = {"page_size": 4, "scale": 0.2, "softcap": 20.0}
        return ops.attention, [keys, values], inputs, [(f32, len(spans), heads, width)], attrs

    for width in 96, 130:
        yield sample([[0, 0, 6], [0, 2, 7], [-1, 0, 0]], [[17, 1]], width, f16, 72)
    for width, dtype, heads in (96, f16, 2), (136, f16, 5), (32, f32, 5):
        yield sample([[0, 0, 7], [-1, 0, 0]], [[17, 1]], width, dtype, 72, heads)
    long = np.resize([17, 0, -1, 5, 16, 9], (1, 68))
    yield sample([[0, 3, 135]], long, 32, q8_0, 4)
    ragged = [[0, 0, 5], [1, 0, 130], [1, 60, 67], [0, 0, 0], [1, 0, 2]]
    yield sample(ragged, long.reshape(2, 34), 32, q4_0, 4)


def recurrences():
    # One run forks into the second window, and one continues its own slot there.
    slots, count = given([[0, -1], [-1, 17], [16, 2], [-1, 16]]), SEGMENTS + 2
    inputs = [floats(4, 5), floats(5, 4), slots]
    yield ops.causal_conv1d, [table(floats(count, 3, 5), 1)], inputs, [(f32, 4, 5)], {}
    for depth, segment in (5, 1), (40, count), (130, count):
        k, rate = given(rng.random((4, 1, depth)) / depth, f32), rng.random((4, 1))
        inputs = [k, k, floats(4, 1, 3), given(-rate, f32), given(rate, f32), slots]
        states = table(floats(count, depth, 3), segment)
        yield ops.gated_delta, [states], inputs, [(f32, 4, 1, 3)], {"heads": "grouped"}


def check(device, only, op, tables, inputs, outputs, attrs):
    """The kernels that ran."""

    def allocate(dtype, *shape, packing=None):
        size = packing.size if packing else dtype.nbytes(math.prod(shape))
        buffer = stack.enter_context(closing(device.allocate(size, "state")))
        sizes[buffer] = size
        return replace(View.dense(buffer, 0, dtype, shape), packing=packing)

    def upload(operand):
        dtype, data, *role = operand
        shape = *data.shape[:-1], data.shape[-1] // dtype.block_bytes * dtype.block
        plain = View.dense(None, 0, dtype, shape)
        packing = device.packing(Step(op, (), (), (), attrs), plain) if role else None
        view = allocate(dtype, *shape, packing=packing)
        uploaded[view.buffer] = data.reshape(-1)
        if packing:
            device.pack(data.reshape(-1), view)
        else:
            view.buffer.write(0, data.reshape(-1))
        return view

    def memory(buffer):
        return buffer.read(0, sizes[buffer])

    with ExitStack() as stack:
        sizes, uploaded = {}, {}
        segments = tuple(tuple(map(upload, each)) for each in tables)
        results = tuple(allocate(*each) for each in outputs)
        step = Step(op, segments, tuple(map(upload, inputs)), results, attrs)
        terms = device.supports(step)
        if terms.workspace:
            step = replace(step, workspace=allocate(i32, terms.workspace // 4))
        kernels = {launch.kernel for launch in planning.launches(step, device.runtime.limits)}
        if only and only not in {kernel.name for kernel in kernels}:
            return set()
        operands = step.load(uploaded.get)
        operands = [x.astype(np.int64 if x.dtype.kind == "i" else float) for x in operands]
        stack.enter_context(closing(device.compile([step]))).run().wait()

        expected, bounds = (
            each if isinstance(each, tuple) else (each,)
            for each in (
                op.reference(*operands, **attrs),
                op.bound(terms.precision, *operands, **attrs),
            )
        )
        for views, wanted, bound in zip(step.results, expected, bounds, strict=True):
            got = np.concatenate([view.load(memory(view.buffer)) for view in views])
            rounding = abs(wanted) * (2.0**-11 if views[0].dtype is f16 else 2.0**-24)
            if not (abs(got - wanted) <= bound + rounding).all():
                print("wrong:", *kernels)
        return kernels


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", help="Just the steps that launch the kernel of this name.")
    parser.add_argument("--replace", nargs=2, help="Plants a fault in the kernels' source.")
    options = parser.parse_args()
    if options.replace:
        source = Kernel.source
        Kernel.source = lambda *arguments: source(*arguments).replace(*options.replace)
    ran = set()
    with open_device("opencl") as device:
        for family in elementwise, movement, rows, matmuls, attention, recurrences:
            processors = 1 if family is matmuls else 100  # One tile then fills the device.
            device.runtime.limits = replace(
                device.runtime.limits, max_blocks=3, processors=processors
            )
            for sample in family():
                ran |= check(device, options.only, *sample)
        for build in (fused_samples.QUICK | fused_samples.SLOW).values():
            ran |= set() if options.only else fused_samples.check(device, build)
        print("driver:", device.info.driver)
    plain = (kernel for kernel in planning.KERNELS if not kernel.matrix_units)
    print("not run:", [str(kernel) for kernel in plain if kernel not in ran])


if __name__ == "__main__":
    main()
