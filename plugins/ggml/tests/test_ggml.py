import json
import math
from pathlib import Path

import pytest

import opdock_ggml
from opdock_conformance.waivers import load_waivers

WAIVERS = Path(opdock_ggml.__file__).with_name("waivers")
SCENARIOS = "ids_that_change", "a_spoilt_cell", "every_op"


def test_the_cpu_backend_runs_every_op_that_it_accepts(script):
    script("scenarios.py", "listing", *SCENARIOS, "unknown_gpu_ops")


def test_a_models_step_is_one_graph_and_gives_its_logits(script, needs_cpu):
    script("scenarios.py", "one_call_for_a_step", "families,gemma4moe")


@pytest.mark.slow
def test_every_family_gives_its_logits(script, needs_cpu):
    script("scenarios.py", "families")


@pytest.mark.slow
def test_the_samples_give_their_logits(script, needs_cpu):
    if not (folder := Path(__file__).parents[4] / "shared" / "models").is_dir():
        pytest.skip("there are no sample models beside the repository")
    assert len(script("scenarios.py", f"samples,{folder}").split()) == 9


@pytest.mark.slow
def test_the_vulkan_backend_runs_every_op_that_it_accepts(script, on_lavapipe):
    script("scenarios.py", *SCENARIOS, "a_long_softmax", **on_lavapipe)


@pytest.mark.slow
def test_the_suite_finds_only_what_is_waived(opdock, ggml_folder):
    flags = "--profile", "quick", "--seed", 1, "-j", 1, "--waivers", WAIVERS / "cpu.toml"
    result = opdock("conform", "ggml", *flags, OPDOCK_GGML_PATH=ggml_folder)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", ["cpu.toml", "vulkan.toml"])
def test_the_waivers_load(name):
    assert all(each.device == "ggml" for each in load_waivers(WAIVERS / name))


def test_what_is_waived_on_the_cpu_is_ggmls_own_behaviour(script, ggml_folder):
    got = json.loads(script("reproduce.py", ggml_folder, "CPU"))
    assert got["f16 weights, 1e5"] == (math.inf if got["version"].startswith("0.") else 1e5)
    assert got["q8_0 weights, 8e6"] == pytest.approx(8e6, 2e-3)
    overflows = [x for x in got if x.endswith(("1e7", "32 x 3000"))]
    assert [math.isfinite(got[x]) for x in overflows] == [False] * 8
    assert got["q8_0 weights, 1e-7"] == 0
    assert got["norm of 10,000 and 10,001"] == pytest.approx(1, 1e-4)
    assert got["the last of 513 sevens"] == 7
    assert got["softmax of 16,385"] == 1


@pytest.mark.slow
def test_what_is_waived_on_vulkan_is_ggmls_own_behaviour(script, ggml_folder, on_lavapipe):
    got = json.loads(script("reproduce.py", ggml_folder, "Vulkan0", **on_lavapipe))
    assert got["f32 weights, 9 rows of 1"] == 1
    assert not math.isfinite(got["f32 weights, 9 rows of 1e5"])
    assert got["norm of 10,000 and 10,001"] != pytest.approx(1, 0.1)
    assert got["the last of 513 sevens"] != 7
    assert math.isnan(got["softmax of 16,385"])
