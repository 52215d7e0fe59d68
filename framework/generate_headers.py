"""Write the C headers' ids from the declarations of the ops and types, so none is kept by hand."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import gguf
import numpy as np

from opdock import dtypes, ops
from opdock.backend import INTERFACE
from opdock.c_interface import abi, ids
from opdock.ops import signatures
from opdock.precision import FUNCTIONS
from opdock.storage import MAX_RANK

TYPES = sorted(dtypes.ALL, key=lambda dtype: dtype.id)
START, END = "// The generated part starts here.", "// The generated part ends here."
C_TYPES = {str: "int32_t", int: "int64_t", float: "float"}

TYPES_HEAD = """\
// opdock's element types. Do not edit: framework/generate_headers.py writes this file from the
// table in opdock/dtypes.py. It has only macros, so C, C++, CUDA, OpenCL C and GLSL can all use it.
//
// OD_<name> is the type's id, which is ggml's and never changes. A block of OD_<name>_BLOCK
// consecutive elements takes OD_<name>_BLOCK_BYTES bytes. A plain type has blocks of one element.
"""

GRIDS_HEAD = """\
// The grids of GGUF's IQ1, IQ2 and IQ3 types. Do not edit: framework/generate_headers.py writes
// this file from the values that the gguf package decodes. It has only macros.
//
// OD_<name>_GRID(X) gives X(codes) for each entry. That is eight codes of two bits, or in IQ3 four
// of four bits, the first lowest. OD_<name>_LEVEL(code) is the value that a code stands for.
"""
GRIDS = {
    "iq1": {"iq1": gguf.quants.IQ1_S},
    "iq2": {name: getattr(gguf.quants, name.upper()) for name in ("iq2_xxs", "iq2_xs", "iq2_s")},
    "iq3_xxs": {"iq3_xxs": gguf.quants.IQ3_XXS},
    "iq3_s": {"iq3_s": gguf.quants.IQ3_S},
}
"""gguf's class for each grid, under the name of the levels that it has."""

GENERATED = """
// opdock's framework/generate_headers.py writes it from the declarations in Python.

#define OPDOCK_MAJOR {major}
#define OPDOCK_MINOR {minor}
#define OPDOCK_MAX_RANK {rank}

// ---- Types, ops and attributes ------------------------------------------------------------------

// X(NAME, name, id, values in a block, bytes in a block). The ids are ggml's, as GGUF stores them.
#define OPDOCK_TYPES(X) \\
{types}

#define OPDOCK_TYPE_ID(NAME, name, id, block, bytes) OPDOCK_TYPE_##NAME = id,
typedef enum opdock_type {{ OPDOCK_TYPES(OPDOCK_TYPE_ID) }} opdock_type;

#define OPDOCK_TYPE_CASE(NAME, name, id, block, bytes) case id: return #name;
static inline const char *opdock_type_name(int32_t type) {{
    switch (type) {{ OPDOCK_TYPES(OPDOCK_TYPE_CASE) }}
    return "an unknown type";
}}

// A backend runs every primitive on f32, f16 and i32. A fused op is optional. Each definition is in
// NumPy's notation, and is followed by the step's operands in their order.
typedef enum opdock_op {{
    // An op of another package, with a dotted `op_name` and `named_attrs`.
    OPDOCK_OP_OTHER = {other},
{ops}
    OPDOCK_OP_COUNT
}} opdock_op;

// The values of the attributes that choose among named cases.
typedef enum opdock_kind {{
{kinds}
}} opdock_kind;

// A step has the attributes that opdock_op lists for it. The others are 0.
typedef struct opdock_attrs {{
    size_t struct_size;
{attributes}
}} opdock_attrs;

// The functions that a device may declare that it approximates.
typedef enum opdock_function {{
{functions}
}} opdock_function;

"""


def types_header() -> str:
    plain = " || ".join(f"(id) == OD_{dtype}" for dtype in TYPES if dtype.block == 1)
    macros = [
        f"#define OD_{dtype} {dtype.id}\n"
        f"#define OD_{dtype}_BLOCK {dtype.block}\n"
        f"#define OD_{dtype}_BLOCK_BYTES {dtype.block_bytes}\n"
        for dtype in TYPES
    ]
    limit = f"// Every id is below this.\n#define OD_TYPE_COUNT {TYPES[-1].id + 1}\n"
    return "\n".join([TYPES_HEAD, *macros, limit, f"#define OD_IS_PLAIN(id) ({plain})\n"])


def indented(lines: Iterable[str], separator: str = "\n") -> str:
    return separator.join(f"    {line}".rstrip() for line in lines)


def enumerators(prefix: str, numbers: Mapping[str, int]) -> str:
    return indented(f"OPDOCK_{prefix}_{name.upper()} = {at}," for name, at in numbers.items())


def op_lines(op: ops.Op) -> Iterator[str]:
    # A docstring lists operands line by line, and the lines of its other paragraphs are refilled.
    definition = re.split(r"\n\n|\n(?=[a-z, ]+: )", inspect.getdoc(op) or "")
    arguments = (f"{part}: {', '.join(names)}" for part, names in signatures.arguments(op).items())
    facts = ["Primitive." if op.primitive else "Fused.", "; ".join(arguments).capitalize() + "."]
    facts += [f"`{name}` is one of {', '.join(x).upper()}." for name, x in op.choices.items()]
    if aliases := signatures.aliases(op):
        facts.append(f"`out` may be the same memory as `{'` or `'.join(aliases)}`.")
    yield ""
    for paragraph in *definition, " ".join(facts):
        yield from (f"// {line}" for line in textwrap.wrap(" ".join(paragraph.split()), 93))
    yield f"OPDOCK_OP_{op.name.upper()} = {ids.OPS[op]},"


def interface_header() -> str:
    """opdock.h, with its generated part written anew."""
    types = (f"X({x.name.upper()}, {x}, {x.id}, {x.block}, {x.block_bytes})" for x in TYPES)
    generated = GENERATED.format(
        major=INTERFACE[0],
        minor=INTERFACE[1],
        rank=MAX_RANK,
        types=indented(types, " \\\n"),
        other=ids.OTHER_OP,
        ops=indented([*(line for op in ids.OPS for line in op_lines(op)), ""]),
        kinds=enumerators("KIND", ids.KINDS),
        attributes=indented(
            f"{C_TYPES[type_]} {name};" + " // An opdock_kind." * (type_ is str)
            for name, type_ in ids.ATTRIBUTES.items()
        ),
        functions=enumerators("FUNCTION", {name: at for at, name in enumerate(FUNCTIONS)}),
    )
    text = abi.HEADER.read_text("utf-8")
    return text[: text.index(START)] + START + generated + text[text.index(END) :]


def grids_header() -> str:
    lines = [GRIDS_HEAD.rstrip()]
    for family, grids in GRIDS.items():
        *levels, last = next(iter(grids.values())).grid_map
        cases = (f"(code) == {code} ? {level} : " for code, level in enumerate(levels))
        lines += "", macro(f"OD_{family}_LEVEL(code)", f"({''.join(cases)}{last})")
        for name, quant in grids.items():
            quant.init_grid()
            codes = np.searchsorted(quant.grid_map, quant.grid[0, 0])
            entries = codes @ 2 ** np.arange(0, 16, 16 // codes.shape[1])
            lines.append(macro(f"OD_{name}_GRID(X)", " ".join(f"X({x:#06x})" for x in entries)))
    return "\n".join([*lines, ""])


def macro(head: str, body: str) -> str:
    return " \\\n    ".join([f"#define {head}", *textwrap.wrap(body, 94)])


def headers() -> dict[Path, str]:
    grids = dtypes.HEADER.with_name("opdock_grids.h")
    return {dtypes.HEADER: types_header(), grids: grids_header(), abi.HEADER: interface_header()}


if __name__ == "__main__":
    for path, text in headers().items():
        path.write_text(text, "utf-8", newline="\n")
