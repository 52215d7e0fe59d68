import functools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from opdock import Weight, dtypes
from opdock_cpu import native

SOURCES = Path(__file__).parents[1] / "native"
SANITIZER = os.environ.get("OPDOCK_TEST_SANITIZER")
FLAGS = "-O1 -march=native -shared -fPIC -pthread -ffp-contract=off -DOD_FOR_TESTS"
MACROS = {
    "avx512": "-DOD_AVX2 -DOD_AVX512",
    "avx2": "-DOD_AVX2",
    "neon": "-DOD_NEON",
    "portable": "",
}
BLOCK_TYPES = [dtype.name for dtype in dtypes.ALL if dtype.block > 1]


@pytest.fixture
def block_types():
    """The names of those that `cpu` must read as they are."""
    return BLOCK_TYPES


@pytest.fixture(params=BLOCK_TYPES)
def block_type(request):
    return dtypes.named(request.param)


@pytest.fixture(params=["f32", "f16", "bf16", *BLOCK_TYPES])
def weight_type(request):
    return dtypes.named(request.param)


@pytest.fixture
def random_weight():
    """Makes a weight of any type. Blocks are random bytes, as most types have no quantizer here."""
    rng = np.random.default_rng(0)

    def make(dtype, *shape):
        if dtype.block == 1:
            return Weight.from_array("w", rng.normal(size=shape), dtype)
        pool = rng.integers(256, size=(2048, dtype.block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            largest = abs(dtype.decode(pool)).max(axis=1)
        blocks = rng.choice(pool[(largest > 0.1) & (largest < 30)], np.prod(shape) // dtype.block)
        return Weight.from_bytes("w", dtype, shape, blocks)

    return make


@pytest.fixture(scope="session")
def build(lacking, tmp_path_factory):
    """Compiles an instruction set's kernels, on SIMDe if this processor lacks it."""

    @functools.cache
    def library(isa):
        command = ["cc", *FLAGS.split(), *MACROS[isa].split(), *SOURCES.glob("*.c"), "-lm"]
        command += "-I", dtypes.HEADER.parent
        if isa not in native.instruction_sets():
            simde = Path(os.environ.get("OPDOCK_TEST_SIMDE", "/usr/include"))
            if not (simde / "simde/arm/neon/cvtn.h").is_file():
                lacking(f"{isa} needs SIMDe 0.8 or later; name its folder in OPDOCK_TEST_SIMDE")
            # SIMDe's sums of bytes wrap as the instructions do, which a sanitizer must allow.
            command += "-DOD_EMULATED", "-fwrapv", "-Wno-psabi", "-isystem", simde
        if SANITIZER:
            command += f"-fsanitize={SANITIZER}", "-fno-sanitize-recover=all"
        name = f"emulated_{isa}" if "-DOD_EMULATED" in command else isa
        path = tmp_path_factory.mktemp(isa) / f"kernels_{name}.native"
        subprocess.run([*command, "-o", path], check=True, env=os.environ | {"LD_PRELOAD": ""})
        return path

    return library


@pytest.fixture(scope="module", params=native.INSTRUCTION_SETS)
def isa(request, needs_cpu, build):
    """Makes `cpu` use each instruction set in turn."""
    name = request.param
    installed = name in native.instruction_sets() and not SANITIZER
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(native.ISA_VARIABLE, name if installed else str(build(name)))
        yield name
