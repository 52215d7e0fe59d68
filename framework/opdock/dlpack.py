"""Other libraries' arrays, as NumPy's, through DLPack.

`np.from_dlpack` would do, but that it has no bf16, and before NumPy 2.1 asks for no host copy.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from opdock.dtypes import Array
from opdock.errors import InputError, describe

_VERSION = (1, 0)
_CPU = 1
_ON_HOST = (_CPU, 3, 11)
"""The device types that the host reads as its own: the CPU, and CUDA's and ROCm's pinned memory."""
_BFLOAT = 4
_TYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (_BFLOAT, 16): "uint16",
    (6, 8): "bool",
}
"""NumPy's type for each of DLPack's type codes and widths."""


class SupportsDLPack(Protocol):
    """An array of PyTorch, JAX, CuPy or the like."""

    def __dlpack__(self) -> Any: ...

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", c_uint64),
        ("dl_tensor", _DLTensor),
    )


# Prototypes of our own, since other libraries set the types of those in `ctypes.pythonapi`.
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(eq=False)
class ArrayBase:
    """Describes `owner`'s memory to NumPy. It lives as long as any array on that memory."""

    __array_interface__: dict[str, Any]
    owner: object


class Imported(NamedTuple):
    array: Array
    """It is read-only, and keeps its producer's memory alive."""
    is_bf16: bool
    """Whether the array holds the bits of bf16 values, as uint16."""

    def values(self) -> Array:
        """The array, or for bf16 a copy as float32."""
        return (self.array.astype(np.uint32) << 16).view(np.float32) if self.is_bf16 else self.array


def imported(what: str, x: Any) -> Imported:
    """The memory of `x` if the host can read that, and otherwise a copy that its library makes."""
    try:
        capsule = _capsule(x)
        tensor = _tensor_in(capsule)
    except Exception as error:
        raise InputError(f"{what} cannot be read through DLPack: {describe(error)}") from error
    if tensor.lanes != 1 or (name := _TYPES.get((tensor.code, tensor.bits))) is None:
        raise InputError(
            f"{what} must be of floats, bfloat16, integers or booleans, "
            f"not {getattr(x, 'dtype', f'DLPack type {tensor.code}')}"
        )
    dtype, shape = np.dtype(name), tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:  # It may have no address.
        return Imported(np.empty(shape, dtype), tensor.code == _BFLOAT)
    strides = tensor.strides[: tensor.ndim] if tensor.strides else ()  # Null for a dense one.
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, True),
        "typestr": dtype.str,
        "shape": shape,
        "strides": tuple(stride * dtype.itemsize for stride in strides) or None,
    }
    # The capsule is not renamed as used, so that it still calls the deleter when it is dropped.
    return Imported(np.asarray(ArrayBase(interface, capsule)), tensor.code == _BFLOAT)


def _capsule(x: Any) -> object:
    device_type = x.__dlpack_device__()[0]
    try:
        if device_type in _ON_HOST:
            return x.__dlpack__(max_version=_VERSION)
        return x.__dlpack__(max_version=_VERSION, dl_device=(_CPU, 0))
    except TypeError:  # Its library predates these keywords.
        if device_type in _ON_HOST:
            return x.__dlpack__()
        raise BufferError("it is on a device, and must first be copied to the host") from None


def _tensor_in(capsule: object) -> _DLTensor:
    name = _capsule_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise BufferError(f"its capsule is named {name!r}")
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor = _DLTensor.from_address(address)
    elif (managed := _DLManagedTensorVersioned.from_address(address)).major == _VERSION[0]:
        tensor = managed.dl_tensor
    else:
        raise BufferError(f"it has version {managed.major} of DLPack, not {_VERSION[0]}")
    if tensor.device_type not in _ON_HOST:
        raise BufferError("it is on a device, and must first be copied to the host")
    return tensor
