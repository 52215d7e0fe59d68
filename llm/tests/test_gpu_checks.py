"""A GPU is checked on a model's own kernels before the model first runs on it."""

import importlib
import os
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import gguf
import numpy as np
import pytest

from opdock import ConformanceWarning, Verdict, dtypes, installed, ops
from opdock_conformance import automatic, values
from opdock_llm import Drafting, Model
from opdock_llm.model import PlannedModel
from opdock_llm.planning.placement import Placement

CARD = (Path(__file__).parent / "simulated_gpu" / "opdock_card.py").read_text("utf-8")
PASSED = Verdict(status="passed", profile="standard", seed=0, date="2000-01-01")
WIDTH, VOCABULARY, TOKENS = 256, 261, list(range(12))
SMALL = {"chunk": 16, "parallel": 2}

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.fixture(scope="module")
def quantized(write_gguf, byte_level_metadata):
    """Writes a one-layer Llama whose matrices are of one type, and whose head is of another."""

    def write(body, head, context=128):
        rng, names = np.random.default_rng(0), ["q", "k", "v", "output"]
        shapes = {f"blk.0.attn_{name}": (WIDTH, body) for name in names}
        shapes |= {f"blk.0.ffn_{name}": (WIDTH, body) for name in ("gate", "up", "down")}
        shapes |= {"token_embd": (VOCABULARY, body), "output": (VOCABULARY, head)}
        tensors = {
            f"{name}.weight": (
                values.blocks(rng, (rows, WIDTH), dtypes.named(kind), "normal"),
                gguf.GGMLQuantizationType[kind.upper()],
            )
            for name, (rows, kind) in shapes.items()
        }
        for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
            tensors[f"{name}.weight"] = np.full(WIDTH, 0.02, np.float32)
        settings = {
            "block_count": 1,
            "context_length": context,
            "embedding_length": WIDTH,
            "attention.head_count": 4,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
        metadata = {f"llama.{key}": value for key, value in settings.items()}
        return write_gguf(metadata | byte_level_metadata(), tensors)

    return write


@pytest.fixture(scope="module")
def q4_k_m(quantized):
    return quantized("q4_k", "q6_k")


@pytest.fixture
def card(install, tmp_path, monkeypatch):
    """Installs the simulated GPUs in this process, each with a pass from the suite."""

    def plug_in(fault="", cards=1, source=CARD):
        install("card", source)
        monkeypatch.setenv("CARD_FAULT", fault)
        monkeypatch.setenv("CARDS", str(cards))
        monkeypatch.syspath_prepend(tmp_path)
        sys.modules.pop("opdock_card", None)
        importlib.invalidate_caches()
        installed.cache_clear()
        for index in range(cards):
            installed().record(installed().resolve(f"card:{index}"), PASSED)

    yield plug_in
    sys.modules.pop("opdock_card", None)
    installed.cache_clear()


def load(path, device=None, **options):
    """The devices that hold the model, its logits, and the warnings about conformance."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Model.load(path, device, **SMALL | options) as model:
            names, logits = [x.name for x in model.planned.plan.holders], model.logits(TOKENS)
    return (
        names,
        logits,
        "\n".join(str(x.message) for x in caught if x.category is ConformanceWarning),
    )


@pytest.mark.slow
def test_an_override_that_names_a_second_gpu_opens_it(card, tiny_llama):
    card(cards=2)
    with PlannedModel(tiny_llama(), placement=Placement(override_tensor={"ffn": "card:1"})) as x:
        (moved,) = x.plan.overridden
        assert (x.plan.devices[moved.device].info.name, len(moved.weights)) == ("card:1", 8)


@pytest.mark.slow
def test_a_gpu_that_is_wrong_only_for_q4_k_is_passed_over_and_the_answer_is_right(
    opdock, install, q4_k_m
):
    install("card", CARD)
    command = "run", q4_k_m, "-p", "the", "-n", 12, "--temp", 0, "-ub", 16
    right = opdock(*command, "--device", "cpu", CARD_FAULT="decode")
    first, again = (opdock(*command, CARD_FAULT="decode") for _ in range(2))
    for result in first, again:
        assert (result.returncode, result.stdout) == (0, right.stdout)
        assert "passing over card:0, which FAILED on the kernels of this model" in result.stderr
        assert "matmul(f32[1, 256], q4_k[256, 256])" in result.stderr
    assert "checking card:0" in first.stderr
    assert "checking" not in again.stderr


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [("scale", "off by"), ("small batch", "is 0, not"), ("crash", "SIGABRT"), ("hang", "hung")],
)
def test_each_kind_of_failure_passes_the_gpu_over(card, q4_k_m, monkeypatch, fault, symptom):
    card(fault)
    if fault == "hang":
        monkeypatch.setattr("opdock_conformance.automatic.TIMEOUT", 3)
    names, logits, said = load(q4_k_m)
    assert names == ["cpu"]
    assert np.array_equal(logits, load(q4_k_m, "cpu")[1])
    assert "passing over card:0" in said
    assert symptom in said
    assert re.search(r"\): matmul\(f32\[\d+, 256\], q4_k\[256, 256\]\)", said)


AS_ACCELERATOR = """
from opdock.backend import Declined

CardBackend.interface, whole = (1, 1), Card.info.fget
Steps.memory_used = lambda self: 0
Card.info = property(lambda x: replace(whole(x), accelerator=True, batch_sizes=(1, 16)))
Card.supports = lambda x, step: x.inner.supports(step) if step.op is ops.matmul else Declined("no")
"""


@pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")
@pytest.mark.parametrize(("fault", "holder"), [("", "card:0"), ("small batch", "cpu")])
def test_an_accelerator_is_checked_on_its_part_of_each_shape(card, q4_k_m, fault, holder):
    card(fault, source=CARD + AS_ACCELERATOR)
    names, _, said = load(q4_k_m)
    assert names == [holder]
    assert ("matmul(f32[16, 256], q4_k" in said) == bool(fault)


def test_the_gpu_still_runs_a_model_that_avoids_its_fault_and_is_checked_once(
    card, quantized, capsys
):
    card("scale")
    for checks in 1, 0:
        names, _, said = load(quantized("q8_0", "q6_k"))
        assert (names, said) == (["card:0"], "")
        assert capsys.readouterr().err.count("checking card:0") == checks


@pytest.mark.parametrize("trouble", ["full", "SIGKILL", "SIGTERM", "MemoryError"])
def test_a_check_that_cannot_run_is_no_pass_and_is_tried_again(card, q4_k_m, trouble):
    card(trouble)
    names, _, said = load(q4_k_m)
    assert names == ["cpu"]
    assert "card:0, which could not be checked" in said
    assert installed().verdict(installed().resolve("card")) == PASSED
    assert len([*(Path(os.environ["OPDOCK_HOME"]) / "verdicts").iterdir()]) == 1


def test_other_limits_rehearse_only_the_new_samples(card, q4_k_m, monkeypatch):
    card("")
    batches = []
    monkeypatch.setattr(automatic, "_rehearse", lambda _, x: batches.append(set(map(repr, x))))
    for parallel in 2, 3, 1:
        load(q4_k_m, parallel=parallel)
    first, more, fewer = batches
    assert 0 < len(more) < len(first) / 2
    assert not more & first
    assert not fewer
    monkeypatch.setattr("opdock.Workload.samples", None)  # An unchanged start makes no samples.
    assert load(q4_k_m)[::2] == (["card:0"], "")


def test_the_samples_have_attention_for_every_kind_of_batch(card, quantized, monkeypatch):
    card("")
    samples = []
    monkeypatch.setattr(automatic, "_rehearse", lambda _, x: samples.extend(x))
    load(quantized("q8_0", "q8_0", context=20_000), parallel=4)
    steps = [step for sample in samples for step in sample if step.op is ops.attention]
    # Each is its tokens, its sequences and the columns of its page table.
    found = {(step.inputs[0].shape[0], *step.inputs[1].shape) for step in steps}
    assert {(tokens, 4, 4) for tokens in (3, 4, 6, 8, 12, 16)} <= found
    assert {(1, 1, 4 << power) for power in range(8)} <= found
    assert {(4, 1, 512), (4, 4, 512), (16, 1, 512), (16, 4, 512)} <= found


def test_a_named_gpu_is_used_with_a_warning(card, q4_k_m):
    card("scale")
    names, _, said = load(q4_k_m, "card")
    assert names == ["card:0"]
    assert "results may be wrong: card:0 FAILED" in said


def test_a_split_goes_on_without_the_gpu_that_fails(card, q4_k_m):
    card("scale", cards=2)
    names, _, said = load(q4_k_m, tensor_split="0,1")
    assert names == ["card:0"]
    assert "passing over card:1" in said


def test_a_draft_model_is_checked_too(card, quantized, q4_k_m):
    card("scale")
    names, _, said = load(quantized("q8_0", "q8_0"), drafting=Drafting(model=q4_k_m))
    assert names == ["cpu"]
    assert "FAILED on the kernels of the draft model" in said


def test_a_change_to_the_kernels_is_checked_anew(card, q4_k_m):
    card("scale", source=CARD.replace("out * 1.01", "out"))
    assert load(q4_k_m)[0] == ["card:0"]
    card("scale")
    assert load(q4_k_m)[0] == ["cpu"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import a_missing_driver", "the plugin card is broken: ModuleNotFoundError"),
        (CARD.replace("return infos", "raise OSError('no driver')"), "card has no device: OSError"),
    ],
    ids=["import", "driver"],
)
def test_run_says_that_a_gpu_plugin_failed_before_it_uses_the_cpu(
    opdock, install, q4_k_m, source, reason
):
    install("card", source)
    command = "run", q4_k_m, "-p", "the", "-n", 1
    result = opdock(*command, CARD_FAULT="")
    assert result.returncode == 0
    assert "using cpu" in result.stderr
    assert reason in result.stderr
    assert reason not in opdock(*command, "--device", "cpu", CARD_FAULT="").stderr


def test_a_hung_check_ends_with_the_command(card, q4_k_m, tmp_path):
    card("hang", source=CARD.replace("time.sleep(600)", "(open('hung', 'w'), time.sleep(600))"))
    arguments = [sys.executable, "-m", "opdock", "plan", q4_k_m, "-ub", "1"]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE) as command:
        while not (tmp_path / "hung").exists() and command.poll() is None:
            time.sleep(0.1)
        assert command.poll() is None
        command.terminate()
        command.communicate(timeout=60)  # The worker holds the pipe for as long as it lives.
