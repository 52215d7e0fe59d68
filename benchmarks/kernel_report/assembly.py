"""Reads NVIDIA's SASS and AMD's assembly as one kind of instruction."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["dot", "matrix", "load", "move", "constant", "other"]

_LABEL = re.compile(r"([.\w$]+):")
_SASS = re.compile(r"\s+/\*\w+\*/\s+(@\S+\s+)?(\S+?)(?:\s+(.*?))?\s*;")
_SASS_BITS = re.compile(r"\.[US]?(8|16|64|128|256)\b")
_AMD = re.compile(r"\s+([a-z]\w+)\s*([^;]*)")
_AMD_LOAD = re.compile(r"(?:global|buffer|flat)_load_(?:d16_(?:hi_)?)?([a-z]+?)x?(\d*)(?:_|$)")
_AMD_UNITS = {"dword": 4, "ushort": 2, "sshort": 2, "short": 2, "ubyte": 1, "sbyte": 1}
_REGISTER = re.compile(r"\b(U?R|[vsa])(?:(\d+)|\[(\d+):(\d+)\])")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    kind: Kind
    """A `dot` is of four bytes with four. A `load` is from any memory, or from another lane."""
    written: tuple[str, ...]
    """The registers of its first operand."""
    sources: tuple[str | None, ...]
    """The register of each later operand, or None for a constant."""
    form: str
    """Its text without its registers. On the same values, the same form gives the same result."""
    loaded_bytes: int
    """What a thread loads from global memory."""
    target: str | None
    falls_through: bool


@dataclass(frozen=True)
class Listing:
    instructions: list[Instruction]
    labels: dict[str, int]


def parse(text: str) -> Listing:
    read: Callable[[str], Instruction | None] = _amd if "s_endpgm" in text else _sass
    listing = Listing([], {})
    for line in text.splitlines():
        if label := _LABEL.match(line):
            listing.labels[label[1]] = len(listing.instructions)
        elif instruction := read(line):
            listing.instructions.append(instruction)
    return listing


def _sass(line: str) -> Instruction | None:
    if not (match := _SASS.match(line)):
        return None
    guard, opcode, operands = match[1], match[2], (match[3] or "").split(", ")
    name, bits = opcode.partition(".")[0], _SASS_BITS.search(opcode)
    size, sources = int(bits[1]) // 8 if bits else 4, _sources(operands)
    kind: Kind = "other"
    if opcode.startswith("IDP.4A"):
        kind = "dot"
    elif name.endswith("MMA"):
        kind = "matrix"
    elif name.startswith(("LD", "ULD", "SHFL")):
        kind = "load"
    elif name in ("MOV", "UMOV") or opcode.startswith("IMAD.MOV"):
        kind = "move" if any(sources) else "constant"
    written = _registers(operands[name == "SHFL"], max(1, size // 4) if kind == "load" else 1)
    target = re.search(r"`\((.*)\)", operands[-1]) if name == "BRA" else None
    ends = name in ("BRA", "EXIT", "RET") and not guard and len(operands) == 1
    loaded = size if name in ("LDG", "LD", "LDGSTS") else 0
    stored = name.startswith("ST") or name == "LDGSTS"
    written, form = () if stored else written, _form(opcode, operands)
    return Instruction(opcode, kind, written, sources, form, loaded, target and target[1], not ends)


def _amd(line: str) -> Instruction | None:
    if not (match := _AMD.match(line)):
        return None
    opcode, operands = match[1], match[2].strip().split(", ")
    sources, loaded = _sources(operands), 0
    kind: Kind = "other"
    if re.match(r"v_dot4c?_[iu]32", opcode):
        kind = "dot"
    elif opcode.startswith(("v_wmma", "v_mfma")):
        kind = "matrix"
    elif re.search(r"_load|ds_read|ds_bpermute|ds_swizzle|v_read\w*lane", opcode):
        kind = "load"
    elif re.match(r"[vs]_(dual_)?mov|v_accvgpr", opcode):
        kind = "move" if any(sources) else "constant"
    if load := _AMD_LOAD.match(opcode):  # Such as dwordx4 and ushort, or from RDNA 3, b128 and u16.
        unit, number = load[1], int(load[2] or 1)
        loaded = _AMD_UNITS[unit] * number if unit in _AMD_UNITS else number // 8
    written = () if re.search("_store|ds_write|s_cmp", opcode) else _registers(operands[0])
    if "::" in line:  # RDNA 3 issues two operations as one instruction.
        written += _registers(line.partition("::")[2].partition(",")[0])
    target = operands[0] if opcode.startswith(("s_branch", "s_cbranch")) else None
    ends = opcode in ("s_branch", "s_endpgm")
    return Instruction(
        opcode, kind, written, sources, _form(opcode, operands), loaded, target, not ends
    )


def _form(opcode: str, operands: list[str]) -> str:
    return opcode + _REGISTER.sub("", " ".join(operands[1:])).replace(".reuse", "")


def _sources(operands: list[str]) -> tuple[str | None, ...]:
    return tuple(next(iter(_registers(operand)), None) for operand in operands[1:])


def _registers(operand: str, count: int = 1) -> tuple[str, ...]:
    if not (match := _REGISTER.search(operand)):
        return ()
    first = int(match[2] or match[3])
    stop = int(match[4]) + 1 if match[4] else first + count
    return tuple(f"{match[1]}{number}" for number in range(first, stop))
