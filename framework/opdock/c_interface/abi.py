"""The structs and enums of opdock.h, for ctypes. A test holds each to the compiler's layout.

Pointers to structs are plain addresses, which are several times faster to fill in.
"""

from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
    sizeof,
)
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

from opdock.c_interface import ids
from opdock.interface import Purpose
from opdock.storage import MAX_RANK

HEADER = Path(__file__).parents[1] / "include" / "opdock.h"
ENTRY_POINT = "opdock_get_backend"

PURPOSES = get_args(Purpose)
DEVICE_KINDS: tuple[Literal["software", "gpu", "integrated", "cpu"], ...]
DEVICE_KINDS = "software", "gpu", "integrated", "cpu"
FORMATS = "f32", "tf32", "f16", "bf16", "int8"


class Status(IntEnum):
    OK = 0
    DECLINED = 1
    UNAVAILABLE = 2
    INVALID_INPUT = 3
    DEVICE_ERROR = 4
    OUT_OF_MEMORY = 5
    DEVICE_LOST = 6
    TIMEOUT = 7
    NOT_CONFIGURED = 8


class Sized(Structure):
    _fields_: ClassVar[Sequence[tuple[str, Any]]] = (("struct_size", c_size_t),)

    @classmethod
    def of(cls, *fields: object) -> Self:
        """One with its size, then these fields, then zeros."""
        return cls(sizeof(cls), *fields)


class Error(Sized):
    _fields_ = (("message", c_char * 512),)


class Options(Sized):
    _fields_ = (("threads", c_int64),)


class Attrs(Sized):
    _fields_ = tuple(
        (name, {str: c_int32, int: c_int64, float: c_float}[type_])
        for name, type_ in ids.ATTRIBUTES.items()
    )


class View(Sized):
    _fields_ = (
        ("buffer", c_void_p),
        ("data", c_void_p),
        ("buffer_id", c_int64),
        ("offset", c_int64),
        ("size", c_int64),
        ("type", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("byte_strides", c_int64 * MAX_RANK),
        ("packing", c_char_p),
        ("value", c_void_p),
    )


class Value(Sized):
    _fields_ = (
        ("whole", c_void_p),
        ("live_in", c_bool),
        ("live_out", c_bool),
        ("constant", c_bool),
    )


class Table(Sized):
    _fields_ = (
        ("segments", c_void_p),
        ("segment_count", c_size_t),
        ("is_read", c_bool),
        ("is_written", c_bool),
    )


class NamedAttr(Sized):
    _fields_ = (("name", c_char_p), ("text", c_char_p), ("number", c_double))


class Step(Sized):
    _fields_ = (
        ("op", c_int32),
        ("mandatory", c_bool),
        ("op_name", c_char_p),
        ("label", c_char_p),
        ("tables", c_void_p),
        ("table_count", c_size_t),
        ("inputs", c_void_p),
        ("input_count", c_size_t),
        ("outputs", c_void_p),
        ("output_count", c_size_t),
        ("attrs", c_void_p),
        ("named_attrs", c_void_p),
        ("named_attr_count", c_size_t),
        ("workspace", c_void_p),
        ("group", c_int64),
        ("graph", c_int64),
    )


class Region(Sized):
    _fields_ = (
        ("device", c_void_p),
        ("buffer", c_void_p),
        ("data", c_void_p),
        ("offset", c_int64),
        ("size", c_int64),
    )


class DeviceInfo(Sized):
    _fields_ = (
        ("description", c_char * 256),
        ("driver", c_char * 256),
        ("features", c_char * 512),
        ("hardware_id", c_char * 64),
        ("kind", c_int32),
        ("priority", c_int32),
        ("total_memory", c_int64),
        ("free_memory", c_int64),
        ("max_buffer", c_int64),
        ("alignment", c_int64),
        ("batch_sizes", c_int64 * 16),
        ("shares_host_memory", c_bool),
        ("deterministic", c_bool),
        ("batch_invariant", c_bool),
        ("accelerator", c_bool),
        ("fixed_pools", c_bool),
        ("attention_follows_spans", c_bool),
        ("fast_top_k", c_bool),
    )


class Precision(Sized):
    _fields_ = (
        ("kind", c_int32),
        ("block", c_int32),
        ("accumulator", c_int32),
        ("result", c_int32),
        ("scale", c_int32),
        ("saturates", c_bool),
        ("keeps_subnormals", c_bool),
        ("absolute_error", c_double * 32),
        ("relative_error", c_double * 32),
    )


class Support(Sized):
    _fields_ = (("workspace", c_int64), ("precision", c_void_p))


class Packing(Sized):
    _fields_ = (("name", c_char * 64), ("size", c_int64))


def _fallible(*arguments: Any) -> Any:
    return CFUNCTYPE(c_int, *arguments, POINTER(Error))


_DEVICE = _BUFFER = _PROGRAM = c_void_p
_NEW = POINTER(c_void_p)
_STEPS = c_void_p, c_size_t


class Backend(Sized):
    _fields_ = (
        ("major", c_int32),
        ("minor", c_int32),
        ("wants_values", c_bool),
        ("device_count", _fallible(POINTER(c_size_t))),
        ("describe", _fallible(c_size_t, POINTER(DeviceInfo))),
        ("open", _fallible(c_size_t, POINTER(Options), _NEW)),
        ("connect", _fallible(c_char_p, POINTER(Options), _NEW)),
        ("device_info", _fallible(_DEVICE, POINTER(DeviceInfo))),
        ("close", CFUNCTYPE(None, _DEVICE)),
        ("allocate", _fallible(_DEVICE, c_size_t, c_int, _NEW)),
        ("write", _fallible(_DEVICE, _BUFFER, c_size_t, c_void_p, c_size_t)),
        ("read", _fallible(_DEVICE, _BUFFER, c_size_t, c_void_p, c_size_t)),
        ("buffer_close", CFUNCTYPE(None, _DEVICE, _BUFFER)),
        ("supports", _fallible(_DEVICE, c_void_p, POINTER(Support))),
        ("compile", _fallible(_DEVICE, *_STEPS, _NEW)),
        ("run", _fallible(_DEVICE, _PROGRAM, POINTER(c_uint64))),
        ("wait", _fallible(_DEVICE, c_uint64, c_double)),
        ("program_close", CFUNCTYPE(None, _DEVICE, _PROGRAM)),
        ("packing", _fallible(_DEVICE, c_void_p, c_void_p, POINTER(Packing))),
        ("pack", _fallible(_DEVICE, c_void_p, c_void_p)),
        ("fuse", _fallible(_DEVICE, *_STEPS, POINTER(c_bool))),
        ("compile_timed", _fallible(_DEVICE, *_STEPS, _NEW)),
        ("timings", _fallible(_DEVICE, _PROGRAM, POINTER(c_double), POINTER(c_double))),
        ("program_memory", _fallible(_DEVICE, *_STEPS, POINTER(c_int64))),
        ("memory_used", _fallible(_DEVICE, _PROGRAM, POINTER(c_int64))),
        ("serialize", _fallible(_DEVICE, _PROGRAM, _NEW, POINTER(c_size_t))),
        ("deserialize", _fallible(_DEVICE, *_STEPS, c_void_p, c_size_t, _NEW)),
        ("compile_copy", _fallible(_DEVICE, POINTER(Region), POINTER(Region), _NEW)),
        ("compile_all_reduce", _fallible(_DEVICE, c_void_p, c_size_t, _NEW)),
    )
