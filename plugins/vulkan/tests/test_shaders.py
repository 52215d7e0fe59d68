import re
import runpy
import shutil
import subprocess
from pathlib import Path

from opdock_vulkan.spirv import readable_types

BUILD = runpy.run_path(str(Path(__file__).parents[1] / "shaders" / "build.py"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.spv")}


def test_the_shipped_spirv_is_that_of_the_sources(tmp_path, lacking):
    version = shutil.which("glslang") and subprocess.check_output(["glslang", "-v"], text=True)
    if not re.search(rf":{re.escape(BUILD['GLSLANG'])}\.", version or ""):
        lacking(f"there is no glslang {BUILD['GLSLANG']}")
    BUILD["build"](tmp_path)
    built, shipped = contents(tmp_path), contents(BUILD["SHIPPED"])
    assert built
    stale = [name for name in built | shipped if built.get(name) != shipped.get(name)]
    assert not stale, "run plugins/vulkan/shaders/build.py"


def test_the_host_finds_the_types_that_the_shaders_read():
    assert {dtype.name for dtype in readable_types()} == {
        *("f32", "f16", "bf16", "i32", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"),
        *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "mxfp4"),
    }
