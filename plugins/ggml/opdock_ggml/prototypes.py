"""What the plugin assumes of ggml's C interface: signatures, two structs and a few constants."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

RANK = 4
SUCCESS = 0
CPU, GPU, INTEGRATED_GPU, ACCELERATOR = range(4)
"""The types of device."""
USAGE_WEIGHTS = 1
POOL_MAX = 0
PRECISION_F32 = 10
BYTE_TYPE = 24
TYPE_COUNT = 42
"""Every accepted version has this many ids of types. It aborts when asked about a later one."""


class InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class TensorHead(ctypes.Structure):
    """The first fields of a tensor. No function sets `strides` freely, so the plugin writes it."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("extents", c_int64 * RANK),
        ("strides", c_size_t * RANK),
    )


class Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


LogCallback = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)

_P = c_void_p
Signature = tuple[Any, ...]
"""The result's type, and then those of the arguments."""

_UNARY = "neg abs relu sqrt exp log tanh sigmoid silu gelu softplus step sum_rows cumsum"
_BINARY = "add sub mul div cpy get_rows mul_mat swiglu_split geglu_split reglu_split"

REQUIRED: dict[str, Signature] = {
    "ggml_commit": (c_char_p,),
    "ggml_log_set": (None, _P, _P),
    "ggml_status_to_string": (c_char_p, c_int),
    "ggml_type_name": (c_char_p, c_int),
    "ggml_type_size": (c_size_t, c_int),
    "ggml_blck_size": (c_int64, c_int),
    # Contexts, tensors and graphs
    "ggml_init": (_P, InitParams),
    "ggml_free": (None, _P),
    "ggml_get_mem_size": (c_size_t, _P),
    "ggml_get_no_alloc": (c_bool, _P),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_new_tensor_4d": (_P, _P, c_int, *[c_int64] * RANK),
    "ggml_op_desc": (c_char_p, _P),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_graph_custom": (_P, _P, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, _P, _P),
    # Ops, whose first argument is a context
    **{f"ggml_{name}": (_P, _P, _P) for name in _UNARY.split()},
    **{f"ggml_{name}": (_P, _P, _P, _P) for name in _BINARY.split()},
    "ggml_arange": (_P, _P, c_float, c_float, c_float),
    "ggml_fill": (_P, _P, _P, c_float),
    "ggml_repeat_4d": (_P, _P, _P, *[c_int64] * RANK),
    "ggml_scale_bias": (_P, _P, _P, c_float, c_float),
    "ggml_norm": (_P, _P, _P, c_float),
    "ggml_rms_norm": (_P, _P, _P, c_float),
    "ggml_pool_2d": (_P, _P, _P, *[c_int] * 5, c_float, c_float),
    "ggml_set_rows": (_P, _P, _P, _P, _P),
    "ggml_mul_mat_id": (_P, _P, _P, _P, _P),
    "ggml_soft_max_ext": (_P, _P, _P, _P, c_float, c_float),
    "ggml_soft_max_add_sinks": (None, _P, _P),
    "ggml_flash_attn_ext": (_P, _P, _P, _P, _P, _P, c_float, c_float, c_float),
    # Devices
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_reg_count": (c_size_t,),
    "ggml_backend_reg_name": (c_char_p, _P),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (_P, c_size_t),
    "ggml_backend_dev_name": (c_char_p, _P),
    "ggml_backend_dev_description": (c_char_p, _P),
    "ggml_backend_dev_type": (c_int, _P),
    "ggml_backend_dev_memory": (None, _P, _P, _P),
    "ggml_backend_dev_backend_reg": (_P, _P),
    "ggml_backend_dev_buffer_type": (_P, _P),
    "ggml_backend_dev_supports_op": (c_bool, _P, _P),
    "ggml_backend_dev_init": (_P, _P, c_char_p),
    "ggml_backend_free": (None, _P),
    "ggml_backend_graph_compute": (c_int, _P, _P),
    "ggml_threadpool_params_init": (None, _P, c_int),
    # Buffers
    "ggml_backend_buft_get_alignment": (c_size_t, _P),
    "ggml_backend_buft_get_max_size": (c_size_t, _P),
    "ggml_backend_buft_get_alloc_size": (c_size_t, _P, _P),
    "ggml_backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "ggml_backend_cpu_buffer_from_ptr": (_P, _P, c_size_t),
    "ggml_backend_buffer_get_base": (_P, _P),
    "ggml_backend_buffer_set_usage": (None, _P, c_int),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_tensor_alloc": (c_int, _P, _P, _P),
    "ggml_backend_view_init": (c_int, _P),
    "ggml_backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
}

BEFORE_1_0: dict[str, Signature] = {
    "ggml_mul_mat_set_prec": (None, _P, c_int),
}

SINCE_1_0: dict[str, Signature] = {
    "ggml_prec_set_acc": (c_bool, _P, c_int),
    "ggml_flash_attn_ext_rows": (_P, _P, _P, _P, _P, _P, _P, c_float, c_float, c_float),
}

PROCEDURES: dict[str, Signature] = {  # A backend gives these by name, if it has them.
    "ggml_backend_get_features": (ctypes.POINTER(Feature), _P),
    "ggml_backend_set_n_threads": (None, _P, c_int),
    "ggml_threadpool_new": (_P, _P),
    "ggml_threadpool_free": (None, _P),
    "ggml_backend_cpu_set_threadpool": (None, _P, _P),
}
