"""A tiny model of every family, with no op on another device."""

from pathlib import Path

import numpy as np
import pytest

from opdock_llm import Model
from opdock_testing import cases
from opdock_testing.running import TOKENS, TOLERANCE, distance, token_by_token, whole

SAMPLES = sorted(Path(__file__).parents[6].glob("shared/models/*/expected.npz"))


@pytest.mark.parametrize("run", [whole, token_by_token])
@pytest.mark.parametrize("family", cases.FAMILIES)
def test_a_tiny_model_gives_the_logits_of_transformers(gpu, tmp_path, family, run):
    logits = run(cases.folder_of(tmp_path, cases.FAMILIES[family]), gpu())
    assert distance(cases.summary(logits), cases.recorded(family)) < TOLERANCE


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.parent.name)
def test_a_sample_beside_the_repository_gives_its_logits(gpu, sample):
    expected = np.load(sample)
    logits = whole(sample.with_name("model.gguf"), gpu(), expected["tokens"].tolist())
    assert distance(logits, expected["logits"]) < TOLERANCE


@pytest.mark.parametrize(("mode", "joint"), [("layer", "peer copies"), ("tensor", "all-reduces")])
def test_two_gpus_share_a_model_without_the_host(gpu, counts, tmp_path, mode, joint):
    path = cases.folder_of(tmp_path, cases.FAMILIES["llama"])
    with Model.load(path, [gpu(0), gpu(1)], kv_type="f32", split_mode=mode) as model:
        model.logits(TOKENS)  # The links check themselves when the first plan asks for them.
        before = counts(joint)
        logits = model.logits(TOKENS)
        assert counts(joint) > before
    assert distance(cases.summary(logits), cases.recorded("llama")) < TOLERANCE
