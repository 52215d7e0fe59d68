"""Finds the vendors' tools: those of `.ci/tools.sh`, then Python's packages', then the system's."""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path(os.environ.get("OPDOCK_GPU_TOOLS") or Path(__file__).parents[2] / "build/gpu-tools")


class MissingToolError(Exception):
    """Its message says how to get the tool."""


def nvrtc() -> Path:
    return _first(_cuda("nvrtc13", "lib*/libnvrtc.so.*"), "NVRTC", "pip install nvidia-cuda-nvrtc")


def nvdisasm() -> Path:
    found = *_cuda("nvdisasm", "bin/nvdisasm"), *map(Path, filter(None, [shutil.which("nvdisasm")]))
    return _first(found, "nvdisasm", "pip install nvidia-cuda-nvdisasm")


def rocm(library: str) -> Path:
    roots = FOLDER / "hiprtc", Path(sys.prefix), Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    found = (path for root in roots for path in sorted(root.glob(f"lib/lib{library}.so*")))
    return _first(found, library, "conda install -c conda-forge hip-runtime-amd")


def radv() -> Path:
    """The driver's manifest."""
    roots = Path(sys.prefix), Path("/usr/local"), Path("/usr")
    manifests = (x for root in roots for x in root.glob("share/vulkan/icd.d/radeon_icd*.json"))
    native = (x for x in manifests if ".i686." not in x.name)
    return _first(native, "RADV", "apt install libvulkan1 mesa-vulkan-drivers")


def _cuda(tool: str, pattern: str) -> list[Path]:
    sites = FOLDER / tool, *map(Path, sys.path)
    wheels = (x for site in sites for x in site.glob("nvidia/*"))
    roots = *wheels, Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"))
    return [path for root in roots for path in sorted(root.glob(pattern))]


def _first(found: Iterable[Path], name: str, command: str) -> Path:
    for path in found:
        return path
    raise MissingToolError(f"{name} is missing: run `. .ci/tools.sh`, or `{command}`")
