import re
import runpy
import shutil
import subprocess
from pathlib import Path

from opdock import dtypes
from opdock_vulkan.spirv import BINDINGS, shader, without_other_types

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


def test_no_two_operands_share_a_binding():
    for path in BUILD["SHIPPED"].glob("*.spv"):
        bindings = [operand.binding for operand in shader(path.stem).operands.values()]
        assert len(bindings) == len({*bindings} & {*range(1, BINDINGS)}), path.stem


def test_a_pipeline_leaves_out_the_routines_of_other_weight_types():
    copy, every_id = shader("copy"), [dtype.id for dtype in dtypes.ALL]
    assert without_other_types(copy, every_id) == copy.code
    one_type = without_other_types(copy, [dtypes.named("iq2_s").id])
    assert len(without_other_types(copy, [])) < len(one_type) < len(copy.code)
