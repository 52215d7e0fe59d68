"""Published checkpoints against transformers, from their text to their logits."""

import numpy as np
import pytest

from opdock_llm import Model
from opdock_testing.running import TOLERANCE, distance

pytestmark = [pytest.mark.usefixtures("needs_cpu"), pytest.mark.slow]

TEXT = (
    "The lighthouse keeper climbed the 214 steps each evening, lit the lamp, and wrote the weather "
    "in a book that nobody read. On the night of the storm he wrote only three words:\n\n"
    "    def fibonacci(n):\n        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)\n"
    "The capital of France is"
)


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2", "microsoft/phi-1_5"]
)
def test_a_checkpoint_agrees_with_transformers(
    tmp_path, published, transformers, record_property, name
):
    folder, saved = published(name), tmp_path / "logits.npy"
    tokens = transformers("save_logits", folder, TEXT, saved)
    expected = np.load(saved)
    with Model.load(folder, "cpu", kv_type="f32", threads=1, context=256) as model:
        assert model.tokenizer.encode(TEXT) == tokens
        logits = model.logits(tokens)
    assert len(tokens) > 64  # They fill more than a page.
    record_property("distance", apart := distance(logits, expected))
    assert apart < TOLERANCE
    np.testing.assert_array_equal(logits.argmax(-1), expected.argmax(-1))
