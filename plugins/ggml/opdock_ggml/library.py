"""One ggml, bound with ctypes once its version and layout have been checked."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from opdock import DType, UnavailableError, dtypes
from opdock.backend import Bytes
from opdock_ggml import prototypes
from opdock_ggml.loading import capture_log, open_libraries
from opdock_ggml.plugin import VARIABLE
from opdock_ggml.prototypes import PRECISION_F32, RANK, InitParams, Signature, TensorHead

OLDEST, NEWEST_MAJOR = (0, 12), 1
"""From 1.0 on, ggml removes or reorders things only with a new major version."""
HOST_ALIGNMENT = 64

_TENSORS_IN_A_BLOCK = 256


@functools.cache
def load(folder: str) -> Library:
    """The ggml in `folder`, or an `UnavailableError` that says what is wrong with it."""
    try:
        return Library(Path(folder).expanduser().absolute())
    except UnavailableError as error:
        raise UnavailableError(f"{VARIABLE} is {folder}, but {error}") from None


class Library:
    """Its attributes that start with `ggml_` are the functions of `prototypes`."""

    def __init__(self, folder: Path) -> None:
        self._libraries = open_libraries(folder)
        self.version_name = "of an unknown version"
        self._bind({"ggml_version": (ctypes.c_char_p,)})
        self.version_name = text(self.ggml_version())
        self.version = _accepted(self.version_name)
        self._bind(prototypes.REQUIRED)
        self._bind(prototypes.SINCE_1_0 if self.version >= (1, 0) else prototypes.BEFORE_1_0)
        capture_log(self._libraries[0])
        self.types = frozenset(filter(self._has_type, dtypes.ALL))
        """Those whose id, name and block sizes are opdock's."""
        self._check_layout()
        if not self.ggml_backend_reg_count():  # It was built to load its backends at run time.
            self.ggml_backend_load_all_from_path(os.fsencode(folder))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} is not among the prototypes of ggml {self.version_name}")

    def procedure(self, registry: int, name: str) -> Any:
        """One of a backend's own functions, or None."""
        address = self.ggml_backend_reg_get_proc_address(registry, name.encode())
        return ctypes.CFUNCTYPE(*prototypes.PROCEDURES[name])(address) if address else None

    def accumulate_in_f32(self, node: int) -> None:
        """Ask that of a matmul, whose sums a GPU otherwise takes in f16."""
        if self.version >= (1, 0):
            self.ggml_prec_set_acc(node, PRECISION_F32)
        elif self.ggml_op_desc(node) == b"MUL_MAT":  # It aborts on MUL_MAT_ID.
            self.ggml_mul_mat_set_prec(node, PRECISION_F32)

    def _bind(self, signatures: Mapping[str, Signature]) -> None:
        for name, (result, *arguments) in signatures.items():
            library = next((each for each in self._libraries if hasattr(each, name)), None)
            if library is None:
                raise UnavailableError(f"its ggml, {self.version_name}, lacks {name}")
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)

    def _has_type(self, dtype: DType) -> bool:
        expected = dtype.name, dtype.block, dtype.block_bytes
        return dtype.id < prototypes.TYPE_COUNT and self._describe(dtype.id) == expected

    def _describe(self, type_id: int) -> tuple[str, int, int]:
        name = text(self.ggml_type_name(type_id)).lower()
        return name, self.ggml_blck_size(type_id), self.ggml_type_size(type_id)

    def _check_layout(self) -> None:
        """Build a few tensors through ggml's functions, and compare them with `prototypes`."""

        def expect(holds: bool, what: str) -> None:
            if not holds:
                raise UnavailableError(
                    f"its ggml, {self.version_name}, has an unknown layout of {what}"
                )

        expect({dtypes.f32, dtypes.f16, dtypes.i32} <= self.types, "types")
        expect(self._describe(prototypes.BYTE_TYPE) == ("i8", 1, 1), "types")
        with closing(Context(self)) as context:
            size = _TENSORS_IN_A_BLOCK * self.ggml_tensor_overhead()
            handle = context.with_room()
            expect(self.ggml_get_mem_size(handle) == size, "contexts")
            expect(self.ggml_get_no_alloc(handle), "contexts")
            head = TensorHead.from_address(context.tensor(dtypes.f16.id, (3, 5, 7, 11)))
            found = head.type, [*head.extents], [*head.strides]
            expect(found == (dtypes.f16.id, [3, 5, 7, 11], [2, 6, 30, 210]), "tensors")


class Context:
    """Holds the descriptions of tensors and graphs. It grows, since a full ggml context aborts."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._blocks: list[tuple[int, Bytes]] = []
        self._current = 0
        self.count = 0
        """How many tensors it has been asked to make room for."""

    def with_room(self) -> int:
        """A ggml context with room for one more tensor."""
        if self.count % _TENSORS_IN_A_BLOCK == 0:
            self._current = self._block(_TENSORS_IN_A_BLOCK * self._library.ggml_tensor_overhead())
        self.count += 1
        return self._current

    def tensor(self, type_id: int, extents: Sequence[int]) -> int:
        """A dense tensor with no memory. Its extents are in ggml's order, the innermost first."""
        ones = [1] * (RANK - len(extents))
        return int(self._library.ggml_new_tensor_4d(self.with_room(), type_id, *extents, *ones))

    def graph(self, size: int) -> int:
        """An empty graph for up to `size` tensors."""
        block = self._block(self._library.ggml_graph_overhead_custom(size, False))
        return int(self._library.ggml_new_graph_custom(block, size, False))

    def close(self) -> None:
        while self._blocks:
            self._library.ggml_free(self._blocks.pop()[0])

    def _block(self, size: int) -> int:
        memory = aligned_bytes(size)  # ggml would abort if an allocation of its own failed.
        handle: int = self._library.ggml_init(InitParams(size, memory.ctypes.data, True))
        self._blocks.append((handle, memory))
        return handle


def aligned_bytes(size: int) -> Bytes:
    memory = np.empty(size + HOST_ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % HOST_ALIGNMENT :][:size]


def text(string: bytes | None) -> str:
    return (string or b"").decode(errors="replace").strip()


def _accepted(name: str) -> tuple[int, int]:
    match = re.match(r"(\d+)\.(\d+)", name)
    version = (int(match[1]), int(match[2])) if match else (0, 0)
    if version < OLDEST or version[0] > NEWEST_MAJOR:
        known = "{}.{} to {}.x".format(*OLDEST, NEWEST_MAJOR)
        raise UnavailableError(f"its ggml is version {name}, and this plugin knows {known}")
    return version
