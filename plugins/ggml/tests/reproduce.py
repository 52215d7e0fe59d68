"""What docs/ggml.md says that ggml does, through ggml's own functions and with no opdock.

`python reproduce.py FOLDER DEVICE` prints each case's result on a device such as CPU or Vulkan0.
"""

import ctypes
import json
import sys
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType
GGML = ctypes.CDLL(str(next(Path(sys.argv[1]).glob("libggml.*"))))
QUIET = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)
PRECISION_F32 = c_int(10)


class InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def call(name, *arguments):
    function = getattr(GGML, f"ggml_{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def quantized(kind, x):
    data, sizes = ctypes.create_string_buffer(x.nbytes), map(c_int64, (0, *x.shape))
    size = call("quantize_chunk", c_int(kind), c_void_p(x.ctypes.data), data, *sizes, None)
    return data.raw[: size.value]


def compute(op, *operands, parameters=()):
    """The values of `ggml_OP` on operands, each of which is a type and a matrix."""
    context = call("init", InitParams(1 << 24, None, True))
    tensors = [
        call("new_tensor_2d", context, c_int(kind), *map(c_int64, np.shape(x)[::-1]))
        for kind, x in operands
    ]
    result = call(op, context, *tensors, *map(c_float, parameters))
    if op == "mul_mat":
        is_new = hasattr(GGML, "ggml_prec_set_acc")
        call("prec_set_acc" if is_new else "mul_mat_set_prec", result, PRECISION_F32)
    call("backend_alloc_ctx_tensors", context, BACKEND)
    for tensor, (kind, x) in zip(tensors, operands, strict=True):
        data = np.int32(x).tobytes() if kind == TYPES.I32 else quantized(kind, np.float32(x))
        call("backend_tensor_set", tensor, data, c_size_t(0), c_size_t(len(data)))
    call("build_forward_expand", graph := call("new_graph", context), result)
    call("backend_graph_compute", BACKEND, graph)
    out = np.empty(
        call("nelements", result).value, np.int32 if operands[0][0] == TYPES.I32 else np.float32
    )
    call("backend_tensor_get", result, c_void_p(out.ctypes.data), c_size_t(0), c_size_t(out.nbytes))
    return out


def matmul(kind, activations, rows=1):
    """The last of `rows` equal sums of 64 activations, each with a weight of 1."""
    a = np.tile(np.pad(activations, (0, 64 - len(activations))), (rows, 1))
    return compute("mul_mat", (kind, np.ones((2, 64))), (TYPES.F32, a))[-1]


CASES = {
    "f16 weights, 1e5": lambda: matmul(TYPES.F16, [1e5]),
    "q8_0 weights, 8e6": lambda: matmul(TYPES.Q8_0, [8e6]),
    **{
        f"{name} weights, 1e7": partial(matmul, TYPES[name.upper()], [1e7])
        for name in ("q8_0", "q4_0", "q5_0", "iq4_nl", "mxfp4", "nvfp4")
    },
    "q8_0 weights, 1e-7": lambda: matmul(TYPES.Q8_0, [1e-7]),
    "q4_1 weights, 32 x 3000": lambda: matmul(TYPES.Q4_1, [3000] * 32),
    "q5_1 weights, 32 x 3000": lambda: matmul(TYPES.Q5_1, [3000] * 32),
    "f32 weights, 9 rows of 1": lambda: matmul(TYPES.F32, [1], 9),
    "f32 weights, 9 rows of 1e5": lambda: matmul(TYPES.F32, [1e5], 9),
    "norm of 10,000 and 10,001": lambda: compute(
        "norm", (TYPES.F32, [[1e4, 1e4 + 1]]), parameters=[1e-5]
    )[1],
    "softmax of 16,385": lambda: compute(
        "soft_max", (TYPES.F32, [100 * (np.arange(16385) == 1024)])
    )[1024],
    "the last of 513 sevens": lambda: compute(
        "get_rows", (TYPES.I32, [[7] * 513]), (TYPES.I32, [[0]])
    )[-1],
}

if __name__ == "__main__":
    call("log_set", QUIET, None)
    if not call("backend_reg_count").value:
        call("backend_load_all_from_path", sys.argv[1].encode())
    BACKEND = call("backend_init_by_name", sys.argv[2].encode(), None)
    results = {name: float(CASES[name]()) for name in sys.argv[3:] or CASES}
    print(json.dumps({"version": ctypes.string_at(call("version")).decode(), **results}))
    call("log_set", None, None)
