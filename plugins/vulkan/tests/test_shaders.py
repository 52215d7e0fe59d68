import re
import runpy
import shutil
import subprocess
from pathlib import Path

from opdock_vulkan.planning.dispatch import TYPES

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


def test_the_host_numbers_types_as_the_shaders_do():
    source = (BUILD["SOURCES"] / "include" / "types.glsl").read_text()
    codes = re.findall(r"(\w+) = (\d+)", source[source.index("const uint") :].split(";")[0])
    assert [(name.lower(), int(code)) for name, code in codes] == [
        (name, code) for code, name in enumerate(TYPES)
    ]
