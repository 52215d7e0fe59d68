"""Run a command with emulated GPUs, behind an unmodified CuPy. It needs x86-64 Linux and g++.

python plugins/simt/emulator/run.py --cupy FOLDER --target sm_90 -- opdock conform cuda
"""

import argparse
import os
import shlex
import sys
import zlib
from pathlib import Path

import libraries

HERE = Path(__file__).parent.resolve()
PATHS = "blas", "capture", "mapping", "nccl", "peer"
FAULTS = [f"{path}-{how}" for path in PATHS for how in ("fails", "wrong")] + ["matrix-wrong"]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cupy", type=Path, required=True, help="where `pip install --target` put a CuPy")
    add("--target", required=True, help="the architecture, such as sm_90 or gfx90a")
    add("--devices", type=int, default=2)
    add("--integrated", action="store_true")
    add("--memory", type=int, default=6 << 10, help="of each device, in MiB")
    add("--max-grid", type=int, default=2**31 - 1, help="the most blocks along x")
    add("--fault", action="append", default=[], choices=FAULTS)
    add("--compiler", type=Path, help="the folder of a real NVRTC or hiprtc; nothing can then run")
    add("--cache", type=Path, default=HERE.parents[2] / "build" / "emulator")
    add("command", nargs="+")
    return parser.parse_args()


def _before(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def main() -> None:
    options = _options()
    cupy, cache = options.cupy.resolve(), options.cache.resolve()
    try:
        folder = libraries.build(cupy, cache)
    except FileNotFoundError as error:
        sys.exit(str(error))
    (cache / "kernels").mkdir(exist_ok=True)
    settings = {
        "LIBRARIES": folder,
        "KERNELS": cache / "kernels",
        "COMPILER": shlex.join([sys.executable, "-IS", str(HERE / "compiler.py")]),
        "BUILD": zlib.crc32(bytes(folder)) >> 1,
        "TARGET": options.target,
        "WARP": 64 if options.target.startswith("gfx9") else 32,
        "DEVICES": options.devices,
        "INTEGRATED": int(options.integrated),
        "MEMORY": options.memory << 20,
        "MAX_GRID": options.max_grid,
        "FAULTS": ",".join(options.fault),
    }
    compiler = (options.compiler or folder / "compiler").resolve()
    environment = {
        # Verdicts and compiled kernels stay apart from those of real devices.
        "OPDOCK_HOME": str(cache / "home"),
        **os.environ,
        **{f"STANDIN_{name}": str(value) for name, value in settings.items()},
        "PYTHONPATH": _before("PYTHONPATH", HERE / "site", cupy),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", folder, compiler),
    }
    os.execvpe(options.command[0], options.command, environment)


if __name__ == "__main__":
    main()
