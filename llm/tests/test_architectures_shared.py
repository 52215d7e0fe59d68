"""The sample models beside the repository, against the logits that come with them."""

import numpy as np
import pytest

from opdock_testing.running import TOLERANCE, distance, token_by_token, whole

pytestmark = pytest.mark.usefixtures("needs_cpu")

SLOW = pytest.mark.slow
MODELS = ["gemma3", "gemma4", "gemma4moe", "lfm2", "llama", "phi2", "qwen3", "qwen35", "qwen35moe"]


@pytest.mark.parametrize("run", [whole, pytest.param(token_by_token, marks=SLOW)])
@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(x, marks=SLOW) for x in ("reference", "cpu+minimal"))]
)
@pytest.mark.parametrize("form", ["", "model.gguf"], ids=["folder", "gguf"])
@pytest.mark.parametrize("model", MODELS)
def test_a_sample_gives_its_logits(shared, model, form, device, run):
    folder = shared / "models" / model
    expected = np.load(folder / "expected.npz")
    logits = run(folder / form, device, expected["tokens"].tolist())
    assert distance(logits, expected["logits"]) < TOLERANCE
