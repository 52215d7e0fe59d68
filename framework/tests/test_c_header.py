"""opdock.h says what the declarations and the loader do."""

import ctypes
import dataclasses
import re
import runpy
from pathlib import Path

import pytest

from opdock import backend
from opdock.c_interface import abi, ids
from opdock.precision import FUNCTIONS

STRUCTS = {
    "opdock" + re.sub("[A-Z]", r"_\g<0>", x.__name__).lower(): x for x in abi.Sized.__subclasses__()
}
ENUMS = {
    "OPDOCK": [status.name for status in abi.Status],
    "OPDOCK_PURPOSE": abi.PURPOSES,
    "OPDOCK_DEVICE": abi.DEVICE_KINDS,
    "OPDOCK_FORMAT": abi.FORMATS,
}


def test_the_generated_parts_are_current():
    generator = runpy.run_path(str(Path(__file__).parents[1] / "generate_headers.py"))
    stale = [x.name for x, text in generator["headers"]().items() if x.read_text("utf-8") != text]
    assert not stale, "run framework/generate_headers.py"


@pytest.mark.parametrize(
    "flags", [("-std=c11", "-pedantic"), ("-xc++", "-std=c++11", "-pedantic")], ids=["c", "c++"]
)
def test_the_compiler_lays_out_each_struct_as_the_loader_does(c_library, flags):
    facts = [f"sizeof({name}) == {ctypes.sizeof(struct)}" for name, struct in STRUCTS.items()]
    for name, struct in STRUCTS.items():
        for field in "struct_size", *dict(struct._fields_):
            place = getattr(struct, field)
            facts.append(f"offsetof({name}, {field}) == {place.offset}")
            facts.append(f"sizeof((({name} *)0)->{field}) == {place.size}")
    for prefix, names in ENUMS.items():
        facts += [f"{prefix}_{name.upper()} == {at}" for at, name in enumerate(names)]
    lines = ["#include <assert.h>", *['#include "opdock.h"'] * 2]
    c_library("\n".join(lines + [f'static_assert({x}, "{x}");' for x in facts]), flags=flags)
    assert {*STRUCTS} == {*re.findall(r"struct (\w+) \{", abi.HEADER.read_text("utf-8"))}


def test_ids_never_change():
    """A library that is already built has these numbers in it. Only append to the lists."""
    assert " ".join(op.name for op in ids.OPS).startswith(
        "copy gather_rows scatter_rows unary binary where reduce matmul top_k rms_norm layer_norm "
        "softmax glu rope attention matmul_experts causal_conv1d gated_delta"
    )
    assert " ".join(ids.KINDS).startswith(
        "neg abs relu sqrt rsqrt exp log tanh sigmoid silu gelu softplus add sub mul div max min "
        "eq lt le sum adjacent halves grouped interleaved erf"
    )
    assert " ".join(FUNCTIONS).startswith(
        "reciprocal sqrt rsqrt exp log tanh erf sigmoid silu gelu softplus"
    )
    assert " ".join(ids.ATTRIBUTES).startswith("kind k eps pairs page_size scale softcap heads")


def test_c_can_say_all_that_python_can():
    def lacks(struct, names):
        return set(names) - {*dict(struct._fields_)}

    def fields(kind):
        return [field.name for field in dataclasses.fields(kind)]

    assert lacks(abi.DeviceInfo, fields(backend.DeviceInfo)) == {"name"}
    assert lacks(abi.Precision, fields(backend.Precision)) == {"flushes", "approximations"}
    assert lacks(abi.View, fields(backend.View)) == {"dtype", "strides"}
    for kind in "Options", "Step", "Value", "Region", "Packing":
        assert not lacks(getattr(abi, kind), fields(getattr(backend, kind)))
    kinds = "Backend", "Device", "Buffer", "Program", "TimedProgram", "Fence"
    methods = {x for kind in kinds for x in vars(getattr(backend, kind)) if x[0] != "_"}
    assert lacks(abi.Backend, methods) == {"devices", "info", "interface", "share"}
