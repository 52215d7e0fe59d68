"""The driver is made to offer a fast path, whose code is then replaced."""

import pytest

from opdock import DeviceError
from opdock_simt.runtime import StepDownWarning
from opdock_simt.source import Kernel

pytestmark = [pytest.mark.usefixtures("opencl"), pytest.mark.filterwarnings("error")]

DOT, DOT_NAME = "dot_4x8packed_ss_int(a, b)", "the integer dot product"
SIGNED = "(i32)dot(convert_float4(as_char4(a)), convert_float4(as_char4(b)))"


@pytest.fixture
def offering(monkeypatch):
    """Gives a new compiler."""
    from opdock_opencl import adapters, compiler, fast_paths

    def make(path, old, new):
        source = Kernel.source
        monkeypatch.setattr(Kernel, "source", lambda *given: source(*given).replace(old, new))
        monkeypatch.setattr(fast_paths, "offered", lambda device: [fast_paths.FastPath[path]])
        return compiler.Compiler(adapters.found()[0].device)

    return make


@pytest.mark.parametrize(
    ("path", "old", "new", "why"),
    [
        ("INTEGER_DOT", DOT, SIGNED.replace("as_char4(b)", "as_uchar4(b)"), "results differ"),
        ("NVIDIA_DP4A", "__asm__(", "unknown(", "cannot build"),
        ("SUBGROUPS", "sub_group_reduce_max(x)", "x", "results differ|cannot build"),
    ],
    ids=["unsigned bytes", "refused", "no reduction"],
)
def test_a_faulty_path_steps_down_on_first_use(offering, path, old, new, why):
    from opdock_opencl import fast_paths

    compiler = offering(path, old, new)
    with pytest.warns(StepDownWarning, match=why):
        kernel = compiler.instance(fast_paths.PROBE)
    (verdict,) = compiler.verdicts().values()
    assert verdict.startswith("stepped down")
    assert (fast_paths.probed(compiler.context, kernel.program) == compiler._plain_results).all()


def test_a_sound_path_is_kept_until_a_kernel_is_refused_because_of_it(offering):
    compiler = offering("INTEGER_DOT", DOT, f"{SIGNED}\n#ifdef REFUSED\n#error\n#endif\n")
    assert compiler.verdicts() == {DOT_NAME: "ok"}

    with pytest.raises(DeviceError, match="cannot build"):
        compiler.instance(Kernel("probe", (("given", "!"),)))
    assert compiler.verdicts() == {DOT_NAME: "ok"}

    with pytest.warns(StepDownWarning, match=f"without {DOT_NAME}"):
        compiler.instance(Kernel("probe", (("REFUSED", 1),)))
    assert compiler.verdicts()[DOT_NAME].startswith("stepped down")
