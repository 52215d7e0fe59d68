"""Compiles the shaders to the SPIR-V that ships in the package: `python shaders/build.py`.

Another version of glslang gives other bytes, so CI's check that they match needs this one.
"""

import subprocess
import sys
from pathlib import Path

from opdock import dtypes

GLSLANG = "16.6"

SOURCES = Path(__file__).parent
SHIPPED = SOURCES.parent / "opdock_vulkan" / "spirv"


def build(folder: Path) -> None:
    """Compile every shader into `folder`, and each `matmul_*` a second time as `experts_*`."""
    for stale in folder.glob("*.spv"):
        stale.unlink()
    for source in sorted(SOURCES.glob("*.comp")):
        variants: dict[str, list[str]] = {source.stem: []}
        if source.stem.startswith("matmul_"):
            variants[source.stem.replace("matmul_", "experts_")] = ["-DEXPERTS"]
        for name, defines in variants.items():
            command = ["glslang", "--quiet", "--target-env", "vulkan1.2", *defines]
            command += ["-P#extension GL_GOOGLE_include_directive : require\n"]
            command += [f"-I{SOURCES / 'include'}", f"-I{dtypes.HEADER.parent}"]
            command += ["-o", str(folder / f"{name}.spv"), str(source)]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    try:
        build(SHIPPED)
    except FileNotFoundError as error:
        sys.exit(f"{error}; install glslang {GLSLANG}")
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
