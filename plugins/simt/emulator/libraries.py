"""Builds the stand-in libraries for one installed build of CuPy."""

import fcntl
import hashlib
import json
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = ("-std=c++17", "-O1", "-mavx2", "-mf16c", "-Wall", "-Wextra", "-Werror", "-fPIC", "-shared")
VERSIONS = {"cuda12x": 12090, "cuda13x": 13000, "rocm_7_0": 70051831}

_VENDOR_SYMBOL = re.compile(r"(cu[A-Z]|cuda|cublas|nccl|_*hip|roc)")
_VENDOR_LIBRARY = re.compile(r"\[(lib(?:cublas|nccl|amdhip|hip|roc|rccl)[^\]]*)\]")
_NOT_SUPPORTED = 801


def flavour(cupy: Path) -> str:
    """Which of `VERSIONS` is installed in the folder `cupy`."""
    for name in VERSIONS:
        if any(cupy.glob(f"cupy_{name}-*.dist-info")):
            return name
    raise FileNotFoundError(f"{cupy} holds none of CuPy's builds for {', '.join(VERSIONS)}")


def build(cupy: Path, cache: Path) -> Path:
    """A folder for `LD_LIBRARY_PATH`, with one library under every name that CuPy asks for."""
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h"), *HERE.glob("*.py")])
    installed = str(sorted(cupy.glob("cupy_*.dist-info"))).encode()
    key = hashlib.sha256(b"".join([installed, *map(Path.read_bytes, sources)])).hexdigest()[:16]
    folder = cache / f"{flavour(cupy)}-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "static.json").exists():
            _build(cupy, folder)
    return folder


def _output(*command: object) -> str:
    return subprocess.run(
        [*map(str, command)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def _build(cupy: Path, folder: Path) -> None:
    version, hip = VERSIONS[flavour(cupy)], flavour(cupy).startswith("rocm")
    modules = sorted(cupy.glob("cupy*/**/*.so"))
    imported = _output("nm", "-Duj", *modules).split()
    symbols = [name.partition("@") for name in imported if _VENDOR_SYMBOL.match(name)]
    names = {name for name, _, _ in symbols}

    static: dict[str, dict[str, int]] = {}
    if not hip:
        runtime = next(cupy.glob("cupy_backends/cuda/api/runtime.*.so"))
        found = re.findall(r"(\w+) [tT] (cuda[A-Z]\w+|PyInit_runtime)\n", _output("nm", runtime))
        static[str(runtime)] = {name: int(offset, 16) for offset, name in found}
        names |= {name for _, name in found} - {"PyInit_runtime"}

    # Python binds every symbol on import. Those with no stand-in fail when they are called.
    stub = 'extern "C" __attribute__((weak, alias("missing"))) int {}();\n'
    (folder / "missing.cpp").write_text(
        f'extern "C" int missing() {{ return {_NOT_SUPPORTED}; }}\n'
        + "".join(map(stub.format, sorted(names)))
    )
    tags = sorted({tag for _, _, tag in symbols if tag})
    (folder / "versions").write_text("".join(f"{tag} {{}};\n" for tag in tags))
    # One unit, so that the standard headers are read once.
    parts = sorted(HERE.glob("*.cpp"))
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in parts))
    library = folder / "libstandin.so"
    _output(
        *("g++", *FLAGS, f"-DVERSION={version}", *["-DHIP"] * hip, "-o", library),
        *("-Wl,-Bsymbolic-functions", f"-Wl,--version-script={folder / 'versions'}"),
        *(folder / "all.cpp", folder / "missing.cpp"),
    )

    needed = set(_VENDOR_LIBRARY.findall(_output("readelf", "-d", *modules)))
    (folder / "compiler").mkdir(exist_ok=True)
    compiler = "libhiprtc.so.7" if hip else f"libnvrtc.so.{version // 1000}"
    loaded = () if hip else ("libcuda.so.1", f"libcublasLt.so.{version // 1000}")
    for name in (*needed, *loaded, f"compiler/{compiler}"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(library)
    (folder / "static.json").write_text(json.dumps(static))
