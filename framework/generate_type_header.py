"""Write `opdock.dtypes.HEADER` from the table of types, so that no kernel numbers them by hand."""

from opdock import dtypes

HEAD = """\
// opdock's element types. Do not edit: framework/generate_type_header.py writes this file from the
// table in opdock/dtypes.py. It has only macros, so C, C++, CUDA, OpenCL C and GLSL can all use it.
//
// OD_<name> is the type's id, which is ggml's and never changes. A block of OD_<name>_BLOCK
// consecutive elements takes OD_<name>_BLOCK_BYTES bytes. A plain type has blocks of one element.
"""


def header() -> str:
    by_id = sorted(dtypes.ALL, key=lambda dtype: dtype.id)
    plain = " || ".join(f"(id) == OD_{dtype}" for dtype in by_id if dtype.block == 1)
    macros = [
        f"#define OD_{dtype} {dtype.id}\n"
        f"#define OD_{dtype}_BLOCK {dtype.block}\n"
        f"#define OD_{dtype}_BLOCK_BYTES {dtype.block_bytes}\n"
        for dtype in by_id
    ]
    limit = f"// Every id is below this.\n#define OD_TYPE_COUNT {by_id[-1].id + 1}\n"
    return "\n".join([HEAD, *macros, limit, f"#define OD_IS_PLAIN(id) ({plain})\n"])


if __name__ == "__main__":
    dtypes.HEADER.write_text(header(), "utf-8", newline="\n")
