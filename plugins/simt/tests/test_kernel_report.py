"""benchmarks/kernel_report, on kernels whose work is known, and on the plugins' host code."""

from collections import Counter
from importlib.util import find_spec

import pytest
from benchmarks.kernel_report import assembly, command, loops, steps, tools
from benchmarks.kernel_report.compiling import compile_all
from benchmarks.kernel_report.gpus import GPUS
from benchmarks.kernel_report.ledger import RtcProgram, Tally

from opdock_testing import generated

H100, RADEON, INSTINCT = GPUS[:3]

# An iteration loads 32 weights of four bits, and 32 activations for each row.
MATVEC = """
#if defined(__CUDA_ARCH__)
__device__ int DOT(int a, int b, int c) {
    asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
    return c;
}
#elif __has_builtin(__builtin_amdgcn_sudot4)
#define DOT(a, b, c) __builtin_amdgcn_sudot4(true, a, true, b, c, false)
#else
#define DOT(a, b, c) __builtin_amdgcn_sdot4(a, b, c, false)
#endif
struct alignas(16) Quad { int at[4]; };
extern "C" __global__ void matvec(const Quad *w, const Quad *x, int *out, int count, int turns) {
    _Pragma("unroll 1") for (int turn = 0; turn < turns; turn++) {
        int sums[ROWS] = {}, plain = 0;
        _Pragma("unroll 1") for (int i = threadIdx.x; i < count; i += 64) {
            const Quad packed = w[turn * count + i];
            _Pragma("unroll") for (int row = 0; row < ROWS; row++) {
                const Quad low = x[2 * (i * ROWS + row)], high = x[2 * (i * ROWS + row) + 1];
                _Pragma("unroll") for (int j = 0; j < 4; j++) {
                    sums[row] = DOT(packed.at[j] & 0x0f0f0f0f, low.at[j], sums[row]);
                    sums[row] = DOT(packed.at[j] >> 4 & 0x0f0f0f0f, high.at[j], sums[row]);
                    plain = DOT(0x01010101, low.at[j], plain);
                }
            }
        }
        for (int row = 0; row < ROWS; row++)
            out[(turn * ROWS + row) * 64 + threadIdx.x] = sums[row] - plain;
    }
}"""


def matvec(gpu, rows):
    option = "--gpu-architecture" if gpu.backend == "cuda" else "--offload-arch"
    return RtcProgram(MATVEC, (f"{option}={gpu.architecture}", f"-DROWS={rows}"))


@pytest.fixture
def compilers(lacking):
    try:
        tools.nvrtc(), tools.nvdisasm(), tools.rocm("hiprtc")
    except tools.MissingToolError as error:
        lacking(str(error))


@pytest.mark.parametrize(
    ("gpu", "rows"), [(H100, 3), (RADEON, 3), pytest.param(INSTINCT, 1, marks=pytest.mark.slow)]
)
def test_the_inner_loop_is_found_and_each_weight_counts_once(compilers, gpu, rows):
    compiled = compile_all({"matvec": matvec(gpu, rows)}, gpu)["matvec"].result()
    (loop,) = loops.inner_loops(assembly.parse(compiled.assembly))
    assert (loop.weights, loop.loads) == (32, {16: 1 + 2 * rows})
    least = 12 * rows + 12 + 1 + 2 * rows  # The dots, the unpacking and the loads.
    assert least < loop.instructions < 2 * least
    assert compiled.resources.registers >= 12
    assert compiled.resources.spill_bytes == 0


def test_a_loop_has_the_blocks_that_lie_apart_and_no_others():
    listing = assembly.parse(
        "\ts_branch BB2\n"
        "BB1:\n\tv_add_u32 v9, v9, v9\n"
        "BB2:\n\tglobal_load_dwordx2 v[0:1], v9, s[0:1]\n\ts_cbranch_scc0 BB4\n"
        "BB3:\n\ts_endpgm\n"
        "BB4:\n\tv_mfma_f32_4x4x4f16 a[0:3], v[0:1], v[0:1], a[0:3]\n"
        "\ts_cbranch_scc0 BB3\n\ts_branch BB1\n"
    )
    assert loops.inner_loops(listing) == [loops.Loop(6, 0, {8: 1}, {"v_mfma_f32_4x4x4f16": 1})]


def test_weights_that_are_loaded_an_iteration_ahead_count():
    listing = assembly.parse(
        "\tv_mov_b32 v0, 0\n"
        "BB1:\n\tv_and_b32 v2, 0xf0f0f0f, v0\n\tv_and_b32 v3, 0xf0f0f0f, v1\n"
        "\tv_dot4c_i32_i8 v8, v2, v4\n\tv_dot4c_i32_i8 v8, v3, v5\n"
        "\tv_dot4c_i32_i8 v9, v6, v4\n\tv_and_b32 v2, 0xf0f0f0f, v7\n\tv_dot4c_i32_i8 v9, v2, v5\n"
        "\tglobal_load_dwordx2 v[0:1], v10, s[0:1]\n\tglobal_load_dwordx2 v[6:7], v11, s[0:1]\n"
        "\ts_cbranch_scc0 BB1\n\ts_endpgm\n"
    )
    assert [loop.weights for loop in loops.inner_loops(listing)] == [16]


def one_launch(gpu):
    tally = Tally(Counter(matvec=1))
    by_type = {"q4_k": {"matvec"}, "q6_k": set(), "q4_0": set()}
    return {gpu: steps.Steps(tally, tally, {}, {"matvec": matvec(gpu, 4)}, by_type)}


def test_a_slow_loop_and_a_type_with_no_dots_miss_their_targets(compilers):
    report = command.report(one_launch(H100), compiles=True)
    assert report["instructions_per_weight"]["sm_90"]["q4_k"] > 2
    assert [name.split()[-1] for name in report["missed"]] == ["q4_k", "q4_0", "q6_k"]


def test_a_missing_compiler_costs_only_its_own_figures(monkeypatch, tmp_path):
    for variable in "OPDOCK_GPU_TOOLS", "ROCM_PATH":
        monkeypatch.setenv(variable, str(tmp_path))
    report = command.report(one_launch(RADEON), compiles=True)
    assert (report["launches_per_token"], report["missed"]) == (1, [])
    assert "hiprtc is missing: run" in report["missing"][0]


@pytest.mark.parametrize("gpu", [H100, pytest.param(RADEON, marks=pytest.mark.slow), GPUS[-1]])
def test_a_null_driver_serves_the_host_code(gpu, lacking):
    if not all(map(find_spec, [f"opdock_{gpu.backend}", *["vulkan"] * (gpu.backend == "vulkan")])):
        lacking(f"the {gpu.backend} plugin is not installed")
    counted = steps.count(gpu, generated.SMALL, plans=False)
    assert counted.decode.launches.keys() <= counted.kernels.keys()
    assert counted.decode.launches.total() > 10
    assert counted.decode_by_type["q4_k"] != counted.decode_by_type["q6_k"]
