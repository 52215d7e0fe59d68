import numpy as np
import pytest

pytest.importorskip("opdock_npu", reason="it needs examples/npu installed")

from opdock import open_device
from opdock_conformance import search
from opdock_conformance.cases import ViolationError
from opdock_conformance.layers import SUBJECTS
from opdock_npu import hardware

MATMUL, SOFTMAX, EXP, TO_BF16 = hardware.matmul, hardware.softmax, hardware.exp, hardware.to_bf16


def test_conformance(opdock_conform):
    """Runs once for each subject of the suite. Choose among them with `pytest -k`."""
    opdock_conform("npu")


@pytest.mark.slow
def test_a_real_model_answers_with_its_matmuls_on_the_npu(opdock, smollm):
    plan = opdock("plan", smollm, "--device", "npu").stdout
    assert "211 x matmul" in plan
    assert "matmul falls back" not in plan
    question = "What is the capital of France?"
    assert "Paris" in opdock("run", smollm, "--device", "npu", "--temp", 0, "-p", question).stdout


def sums_in_bf16(a, b, out):
    part = np.empty_like(out)
    out[...] = 0
    for start in range(0, a.shape[1], hardware.LANES):
        MATMUL(*(x[:, start : start + hardware.LANES] for x in (a, b)), part)
        out[...] = hardware.rounded(out + part)


def loses_one_term_of_a_long_row(a, b, out):
    MATMUL(a * (np.arange(a.shape[1]) != 300), b, out)


def skips_a_last_short_tile(a, b, out):
    rows = len(b) // 256 * 256 or len(b)
    MATMUL(a, b[:rows], out[:, :rows])


def takes_rows_for_dense(a, b, out):
    MATMUL(np.lib.stride_tricks.as_strided(a, strides=(4 * a.shape[1], 4)), b, out)


def clips_large_activations(a, b, out):
    MATMUL(np.clip(a, -65504, 65504), b, out)


def leaves_a_vector_out_of_the_sum(x, out):
    powers = EXP(x - x.max(axis=-1, keepdims=True, initial=-3e38))
    out[...] = powers / np.maximum(powers[:, : max(32, x.shape[1] - 32)].sum(-1, keepdims=True), 1)


def gives_masks_a_weight(x, out):
    SOFTMAX(np.maximum(x, -1e30), out)


def takes_the_max_of_one_vector(x, out):
    powers = np.exp(x - x[:, :32].max(axis=-1, keepdims=True, initial=-3e38))
    out[...] = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-30)


def has_a_coarser_table(x):
    return EXP(np.rint(x * 8) / 8)


def has_one_wrong_entry(x):
    return EXP(x) * np.where(np.rint(x * np.log2(np.e) * 256) % 256 == 201, 1.1, 1)


def flushes_early(x):
    return np.where(x < -9, 0, EXP(x))


def keeps_six_bits(x):
    return TO_BF16(x) & 0xFFFC


FAULTS = [
    ("matmul", "matmul f32", sums_in_bf16),
    ("matmul", "matmul f32", loses_one_term_of_a_long_row),
    ("matmul", "matmul f32", skips_a_last_short_tile),
    ("matmul", "matmul f32", takes_rows_for_dense),
    ("matmul", "matmul f32", clips_large_activations),
    ("to_bf16", "matmul f32", keeps_six_bits),
    ("softmax", "softmax", leaves_a_vector_out_of_the_sum),
    ("softmax", "softmax", gives_masks_a_weight),
    ("softmax", "softmax", takes_the_max_of_one_vector),
    ("exp", "softmax", has_a_coarser_table),
    ("exp", "softmax", has_one_wrong_entry),
    ("exp", "softmax", flushes_early),
]


@pytest.mark.parametrize(("part", "subject", "fault"), FAULTS, ids=[x[2].__name__ for x in FAULTS])
def test_its_declaration_excuses_no_fault(monkeypatch, part, subject, fault):
    monkeypatch.setattr(hardware, part, fault)
    device, subject = open_device("npu"), next(x for x in SUBJECTS if str(x) == f"ops/{subject}")
    answers = (draw.attempt(device) for draw in search.draws(subject, "standard", 0))
    violation = next(x for x in answers if isinstance(x, ViolationError))
    assert "\nwrong: " in str(violation)
