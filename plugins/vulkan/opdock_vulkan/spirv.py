"""The shipped shaders, and what each declares. The host keeps no second copy of their layouts."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib import resources

import numpy as np

from opdock import DType, dtypes

BINDINGS = 11
"""The number of descriptor bindings: the arguments, then the operands, and last the grids."""

_HEADER_WORDS = 5
# Opcodes, and then decorations.
_UNDEFINED, _EXECUTION_MODE, _CAPABILITY = 1, 16, 17
_NAME, _MEMBER_NAME, _POINTER, _FUNCTION, _CALL = 5, 6, 32, 54, 57
_RUNTIME_ARRAY, _STRUCT = 29, 30
_VARIABLE, _DECORATE, _MEMBER_DECORATE = 59, 71, 72
_SPEC_ID, _ARRAY_STRIDE, _NON_WRITABLE, _BINDING, _OFFSET = 1, 6, 24, 33, 35
_LOCAL_SIZE = 17  # An execution mode.
# From OpGroupNonUniformAll to OpGroupNonUniformQuadSwap, and from GroupNonUniformVote to
# GroupNonUniformQuad. Every device has the basic capability, which comes before these.
_SUBGROUP_OPCODES, _SUBGROUP_CAPABILITIES = range(334, 367), range(62, 69)


@dataclass(frozen=True)
class Operand:
    binding: int
    written: bool


@dataclass(frozen=True)
class Structure:
    size: int
    fields: Mapping[str, int]
    """The byte offset of each field."""


@dataclass(frozen=True)
class Shader:
    code: bytes
    constants: Mapping[str, int]
    """The id of each specialization constant. The workgroup's nameless size is THREADS."""
    arguments: Mapping[str, int]
    """The byte offset of each argument."""
    element: Structure
    """That of the array with which the arguments end, if they do."""
    operands: Mapping[str, Operand]
    """The arguments that also have a descriptor."""
    functions: Mapping[int, str]
    """The name of each function that it calls, by id."""
    threads: int
    """The size of its workgroups, unless THREADS sets it."""


@functools.cache
def shader(name: str) -> Shader:
    code = (resources.files(__package__) / "spirv" / f"{name}.spv").read_bytes()
    names: dict[int, str] = {}
    members: defaultdict[int, list[str]] = defaultdict(list)
    types: dict[int, int] = {}  # The type that each pointer or variable points to.
    marks: defaultdict[int, dict[int | tuple[int, int], int]] = defaultdict(dict)
    elements: dict[int, int] = {}  # The type of the elements of each array.
    last_fields: dict[int, int] = {}  # The type of the last field of each structure.
    threads = 1
    declarations = itertools.takewhile(lambda each: each[0] != _FUNCTION, _instructions(code))
    for opcode, (target, *rest) in declarations:
        if opcode == _NAME:
            names[target] = _string(rest)
        elif opcode == _MEMBER_NAME:
            members[target].append(_string(rest[1:]))
        elif opcode == _RUNTIME_ARRAY:
            elements[target] = rest[0]
        elif opcode == _STRUCT:
            last_fields[target] = rest[-1]
        elif opcode == _POINTER:
            types[target] = rest[1]
        elif opcode == _VARIABLE:
            types[rest[0]] = types[target]
        elif opcode == _DECORATE:
            marks[rest[0]][target] = rest[-1]
        elif opcode == _MEMBER_DECORATE:
            marks[rest[1]][target, rest[0]] = rest[-1]
        elif opcode == _EXECUTION_MODE and rest[0] == _LOCAL_SIZE:
            threads = rest[1]

    def offsets(structure: int) -> dict[str, int]:
        return {x: marks[_OFFSET][structure, at] for at, x in enumerate(members[structure])}

    arguments: dict[str, int] = {}
    element = Structure(0, {})
    operands: dict[str, Operand] = {}
    for variable, binding in marks[_BINDING].items():
        assert isinstance(variable, int)
        block = types[variable]
        if binding == 0:
            arguments = offsets(block)
            if (last := last_fields[block]) in elements:
                element = Structure(marks[_ARRAY_STRIDE][last], offsets(elements[last]))
        elif members[block][0].endswith("_data"):
            operand = Operand(binding, written=(block, 0) not in marks[_NON_WRITABLE])
            operands[members[block][0].removesuffix("_data")] = operand
    ids = marks[_SPEC_ID].items()
    constants = {names.get(x, "THREADS"): at for x, at in ids if isinstance(x, int)}
    # glslang names a function by its signature, and drops one that is never called.
    functions = {at: x.partition("(")[0] for at, x in names.items() if "(" in x}
    return Shader(code, constants, arguments, element, operands, functions, threads)


@functools.cache
def readable_types() -> frozenset[DType]:
    """The types that the kernels read: the plain ones, and those that `blocks.glsl` unpacks."""
    routines = shader("copy").functions.values()
    return frozenset(x for x in dtypes.ALL if x.block == 1 or f"unpack_{x}" in routines)


def without_other_types(source: Shader, constants: Collection[int]) -> bytes:
    """The code, with no call of a weight type's `unpack_NAME` unless a constant is that type's id.

    Mesa inlines every routine before it folds the switch, which would take most of its time.
    """
    routines = {f"unpack_{x}": x for x in dtypes.ALL if x not in dtypes.CACHE_TYPES}
    types = {at: routines[name] for at, name in source.functions.items() if name in routines}
    unused = {at for at, dtype in types.items() if dtype.id not in constants}
    words: list[int] = []
    caller = None
    for opcode, operands in _instructions(source.code):
        caller = operands[1] if opcode == _FUNCTION else caller
        # One type's routine may build on another's.
        if opcode == _CALL and operands[2] in unused and caller not in types:
            words += _encoded(_UNDEFINED, operands[:2])
        else:
            words += _encoded(opcode, operands)
    return source.code[: 4 * _HEADER_WORDS] + np.array(words, "<u4").tobytes()


def without_subgroups(code: bytes) -> bytes:
    """The code with no optional subgroup capability, and an undefined value for each use of one.

    subgroups.glsl reaches none of those at a SUBGROUP_SIZE of 1, but a module may not even declare
    a capability that the device lacks.
    """
    words: list[int] = []
    for opcode, operands in _instructions(code):
        if opcode in _SUBGROUP_OPCODES:
            result_type, result, *_ = operands
            words += _encoded(_UNDEFINED, [result_type, result])
        elif opcode != _CAPABILITY or operands[0] not in _SUBGROUP_CAPABILITIES:
            words += _encoded(opcode, operands)
    return code[: 4 * _HEADER_WORDS] + np.array(words, "<u4").tobytes()


def _encoded(opcode: int, operands: list[int]) -> list[int]:
    return [(len(operands) + 1) << 16 | opcode, *operands]


def _instructions(code: bytes) -> Iterator[tuple[int, list[int]]]:
    """The opcode and operands of each instruction."""
    words, at = np.frombuffer(code, "<u4").tolist(), _HEADER_WORDS
    while at < len(words):
        size, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + size]
        at += size


def _string(words: list[int]) -> str:
    return np.array(words, "<u4").tobytes().rstrip(b"\0").decode()
