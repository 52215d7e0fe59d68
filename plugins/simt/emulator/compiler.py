"""Stands in for NVRTC and hiprtc: g++ compiles standard input, and this prints where to."""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = (
    *("-std=c++17", "-O1", "-fexpensive-optimizations", "-mavx2", "-mfma", "-mf16c", "-w", "-pipe"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-fno-exceptions", "-fvisibility=hidden"),
    # A GPU faults on a misaligned access, which x86 would let pass.
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    *("-shared", "-fPIC", "-nostdlib"),
)

_TARGET = re.compile(r"--(?:gpu-architecture|offload-arch)=(?:sm_|compute_)?([\w:+-]+)")
_PTX = re.compile(r'asm\("([\w.]+) [^"]*" : "=\w"\((\w+)\) : ([^;]*)\);')
_VECTOR_PTX = re.compile(r'asm volatile\(((?:\s*"[^"]*")+)\s*:([^;]*)\);')
_OPERAND = re.compile(r'"[=+]?\w"\(([^()]*)\)')
_KERNEL = re.compile(r"__global__\s+void\s+(\w+)")


def _call(match: re.Match[str]) -> str:
    operands = re.sub(r'"\w"', "", match[3])
    return f"{match[2]} = ptx_{match[1].replace('.', '_')}({operands});"


def _vector_call(match: re.Match[str]) -> str:
    """A call for an instruction whose first operand is a vector, read as its text orders them."""
    name, _, text = "".join(re.findall(r'"([^"]*)"', match[1])).partition(" ")
    operands = _OPERAND.findall(match[2])
    target, _, sources = re.sub(r"[\[\];]", "", text).partition("}")
    text = re.sub(
        r"%(\d+)", lambda x: operands[int(x[1])], f"{target.replace('%', '&%')}}}{sources}"
    )
    return f"ptx_{name.replace('.', '_')}({text});"


def without_ptx(source: str) -> str:
    return _VECTOR_PTX.sub(_vector_call, _PTX.sub(_call, source))


def _gxx(text: str, *arguments: str) -> str:
    done = subprocess.run(
        ["g++", *FLAGS, "-xc++", "-", *arguments], input=text, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def main(options: list[str]) -> None:
    target = _TARGET.search(" ".join(options))
    if not target:
        sys.exit(f"no architecture is named in {options}")
    defines = [f"-DEMULATED_WARP={os.environ['STANDIN_WARP']}"]
    if target[1].isdigit():
        defines.append(f"-D__CUDA_ARCH__={target[1]}0")
    else:
        name = target[1].partition(":")[0]
        defines += f"-D__{name}__", f"-D__{name[:-2].upper()}__"
    # Only macros can say which functions are kernels, so the exports are expanded afterwards.
    marker = "\nEXPORT_KERNEL(KERNEL_NAME)"
    source = without_ptx(sys.stdin.read()) + marker
    text = _gxx(source, "-E", "-P", "-include", str(HERE / "builtins.h"), *defines)
    body, _, export = text.rstrip().rpartition("\n")
    exports = (export.replace("KERNEL_NAME", name) for name in _KERNEL.findall(body))
    text = "\n".join(
        [body.replace("__global__", "inline __attribute__((always_inline))"), *exports]
    )

    key = hashlib.sha256(f"{FLAGS}{text}".encode()).hexdigest()[:32]
    library = Path(os.environ["STANDIN_KERNELS"], f"{key}.so")
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _gxx(text, "-o", str(library.with_suffix(".part")))
            library.with_suffix(".part").rename(library)
    print(library, end="")


if __name__ == "__main__":
    main(sys.argv[1:])
