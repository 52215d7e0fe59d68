"""Faults that need two or three things at once are found, and the failure says which things."""

import json
import re

import pytest

PREAMBLE = """
import threading
compile_calls = NumpyDevice.compile

def spoil(program, when):
    "Makes the program's last result wrong in each run for which `when` is true."
    out = program._calls[-1].args[-1]
    program._calls.append(lambda: when() and np.copyto(out, 99))
    return program

def on_compile(change):
    NumpyDevice.compile = lambda self, steps: change(self, steps, compile_calls(self, steps))
"""

TRANSPOSED_AND_LONG = """
def matmul(a, b, out, right=KERNELS["matmul"]):
    cut = 256 if b.shape[-2] > 1 and b.strides[-2] < b.strides[-1] and b.strides[-2] else None
    right(a[..., :cut], b[..., :cut], out)
KERNELS["matmul"] = matmul
"""
SIGNED_INDEX_ON_THE_FAST_PATH = """
def reduce_rows(x, out, kind):
    fast = x.ndim == 2 and x.flags.c_contiguous and x.shape[1] % 16 == 0
    reduce(x[: 2**15] if fast else x, out[: 2**15] if fast else out, kind)
KERNELS["reduce"] = reduce_rows
"""
FUSED_BIAS_TAKEN_FOR_A_ROW = """
@on_compile
def fuse(device, steps, program):
    for at, (first, then) in enumerate(zip(steps, steps[1:]), 1):
        kinds = first.op.name, then.attrs.get("kind")
        if kinds == ("top_k", "add") and then.inputs[0] == first.outputs[0]:
            a, b, out = program._calls[at].args
            program._calls[at] = partial(np.add, a, b[(0,) * (b.ndim - 1)], out)
    return program
"""
SKIPS_THE_STEP_AFTER_A_FLUSH = """
@on_compile
def skip(device, steps, program):
    kept = [at < 100 or step.op.name != "top_k" for at, step in enumerate(steps)]
    program._calls = [call for call, keep in zip(program._calls, kept) if keep]
    return program
"""
CACHED_BY_SHAPES = """
@on_compile
def cache(device, steps, program):
    key = [(x.op, x.attrs, x.types, [(v.shape, v.strides) for v in x.reads]) for x in steps]
    last, device.last = getattr(device, "last", None), (key, program)
    if last and last[0] == key and last[1]._calls:
        program._calls = list(last[1]._calls)
    return program
"""
CONTEXT_OF_THE_OPENING_THREAD = """
@on_compile
def bind(device, steps, program):
    is_other = lambda: threading.current_thread() is not threading.main_thread()
    return spoil(program, is_other) if steps[-1].op.name == "top_k" else program
"""
SCRATCH_THAT_HANDLES_SHARE = """
import time
def shared(x, values, indices, k, scratch={}):
    scratch["x"] = x.copy()
    time.sleep(0.002)
    top_k(scratch["x"] if scratch["x"].shape == x.shape else x, values, indices, k)
KERNELS["top_k"] = shared
"""
INPUT_BUFFERS_LOSE_THEIR_OFFSET = """
import dataclasses
def allocate(self, size, purpose):
    (buffer := NumpyBuffer(size)).purpose = purpose
    return buffer
NumpyDevice.allocate, aligned = allocate, NumpyBuffer.array
def array(view):
    unit = 16 if view.buffer.purpose == "input" else 1
    return aligned(dataclasses.replace(view, offset=view.offset // unit * unit))
NumpyBuffer.array = array
"""


def conform(opdock, op, *flags):
    return opdock("conform", "demo", "--op", op, "--seed", 0, "-x", *flags)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("fault", "op", "conditions"),
    [
        (TRANSPOSED_AND_LONG, "matmul", "the layout of b is transposed and K > 256 and N > 1"),
        slow(
            SIGNED_INDEX_ON_THE_FAST_PATH,
            "reduce",
            "rows > 32,768.*columns is 16 or 64 .not|columns is 16.*rows > 32,768",
        ),
        slow(FUSED_BIAS_TAKEN_FOR_A_ROW, "top_k", "the consumer is an add"),
        slow(SKIPS_THE_STEP_AFTER_A_FLUSH, "top_k", "the position is deep in a long program"),
        slow(CACHED_BY_SHAPES, "top_k", "the history is the same shapes at other addresses"),
        slow(CONTEXT_OF_THE_OPENING_THREAD, "top_k", "the thread is another"),
        slow(SCRATCH_THAT_HANDLES_SHARE, "top_k", "the handle is raced"),
        slow(
            INPUT_BUFFERS_LOSE_THEIR_OFFSET,
            "top_k",
            "x is unaligned and the buffer of x is an input",
        ),
    ],
    ids=["layout", "fast path", "fusion", "position", "history", "threads", "handles", "buffer"],
)
def test_a_failure_names_what_it_needs_and_replays(opdock, demo, fault, op, conditions):
    demo(PREAMBLE + fault)
    result = conform(opdock, op)
    said = re.search("It fails only when (.*)", result.stdout)
    assert said, result.stdout
    assert re.search(conditions, said[1]), said[1]
    replay = re.search("To replay it: opdock replay (.*)", result.stdout)[1]
    assert opdock("replay", replay).returncode == 1


def waive(tmp_path, *subjects):
    entries = ", ".join(f'{{subject = "{x}", reason = "known"}}' for x in subjects)
    (tmp_path / "w.toml").write_text(f"version = 1\nwaiver = [{entries}]")
    return "--waivers", "w.toml"


@pytest.mark.parametrize(
    ("fault", "subjects"),
    [
        slow(
            'BINARY["sub"] = np.add',
            ["ops/binary sub f32", "ops/softmax", "ops/*_norm", "ops/rope *"],
        ),
        slow(PREAMBLE + CACHED_BY_SHAPES, ["protocol/rebuilt reduce"]),
    ],
    ids=["a consumer", "history"],
)
def test_a_waiver_covers_its_fault_in_other_subjects_too(opdock, demo, tmp_path, fault, subjects):
    demo(fault)
    flags = "reduce", "--layer", "ops"
    assert conform(opdock, *flags).returncode == 1
    result = conform(opdock, *flags, *waive(tmp_path, *subjects))
    assert result.returncode == 0, result.stdout
    assert "its failures are WAIVED" in result.stdout


@pytest.mark.slow
def test_the_report_lists_the_levels_and_pairs_that_were_declined(opdock, demo, tmp_path):
    demo("""
from opdock import ops
KERNELS["softmax"] = lambda x, out: np.copyto(out, ops.softmax.evaluate([x], {})[0])
accepts = NumpyDevice.supports
def supports(self, step):
    x = step.inputs[0]
    lacks = x.shape[-1] > 1024 or (128 < x.shape[-1] <= 256 and x.offset % 64)
    return Declined("no such kernel") if step.op is ops.softmax and lacks else accepts(self, step)
NumpyDevice.supports = supports
""")
    result = conform(opdock, "softmax", "--layer", "ops", "--json", "r.json", "--html", "r.html")
    assert "never ran natively: softmax" in result.stdout
    ((pairs,),) = (x["pairs"] for x in json.loads((tmp_path / "r.json").read_text())["devices"])
    assert ["the size: columns from 1,025 to 8,192"] in pairs["declined"]
    assert ["the offset of x: unaligned", "the size: columns from 129 to 256"] in pairs["declined"]
    assert ["the offset of x: none", "the size: columns from 129 to 256"] not in pairs["declined"]
    assert pairs["covered"] > 1000
    assert "the size: columns from 1,025 to 8,192" in (tmp_path / "r.html").read_text("utf-8")
