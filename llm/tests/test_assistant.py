"""Gemma 4's assistant, which drafts from the target's own cache."""

import collections
import json
import os
import types

import numpy as np
import pytest

from opdock import InputError, TensorParallel
from opdock_llm import Drafting, Model
from opdock_llm.engine.inputs import Feed
from opdock_testing.cases import FAMILIES, folder_of, gguf_of, summary
from opdock_testing.running import TOLERANCE, distance

from .architectures.assistants import CLUSTERED, RECORD, assistant_folder, assistant_gguf

pytestmark = pytest.mark.usefixtures("needs_cpu")

GEMMA = FAMILIES["gemma4"]
TEXT, DRAFT = np.random.RandomState(6).randint(3, 90, 69).tolist(), [7, 50, 21]
"""The first cell that the assistant sees is on a page that the target's window has left."""
CASES = {
    "dense": (GEMMA, {}, TEXT),
    "clustered": (GEMMA, CLUSTERED, TEXT),
    "within the window": (GEMMA, {}, TEXT[:3]),
    "of a model with experts": (FAMILIES["gemma4moe"], {}, TEXT),
}


def folders(path, config, outer=()):
    return folder_of(path / "target", config), assistant_folder(path / "assistant", config, outer)


def assistant_logits(target, assistant, text, device="cpu"):
    """A row for each of `DRAFT`, in which a token of no chosen cluster is as in transformers."""
    drafting = Drafting(model=assistant)
    with Model.load(target, device, kv_type="f32", threads=1, drafting=drafting) as model:
        runner, (drafter,), rows = model.engine._runner, model.engine._speculator.drafters, []
        hidden = runner.run([Feed(sequence := runner.cache.begin(), text)]).hidden
        assert runner.cache.reserve(sequence, 1)
        for token in DRAFT:
            outputs = drafter.predict([Feed(sequence, [token])], hidden)
            hidden, (scores,) = outputs["hidden"], outputs["logits"]
            rows.append(np.full(runner.architecture.vocab_size, scores.min() - 1))
            rows[-1][outputs["ids"][0] if "ids" in outputs else ...] = scores
    return np.array(rows)


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(tmp_path, transformers, name):
    config, outer, text = CASES[name]
    paths = folders(tmp_path, config, outer)
    expected = np.array(transformers("assistant_logits", *paths, text, DRAFT))
    if os.environ.get("OPDOCK_RECORD"):
        record = json.loads(RECORD.read_text()) | {name: summary(expected).round(6).tolist()}
        lines = (f' "{key}": {record[key]}' for key in CASES if key in record)
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert distance(assistant_logits(*paths, text), expected) < TOLERANCE


@pytest.mark.parametrize("name", CASES)
def test_both_forms_match_the_record_of_transformers(tmp_path, write_gguf, name):
    (config, outer, text), expected = CASES[name], json.loads(RECORD.read_text())[name]
    forms = [folders(tmp_path, config, outer)]
    if not outer:
        forms.append((gguf_of(write_gguf, config), assistant_gguf(write_gguf, config)))
    for paths in forms:
        assert distance(summary(assistant_logits(*paths, text)), expected) < TOLERANCE


def twice(tensors):
    return tensors | {"masked_embedding.token_ordering": np.arange(96) // 2}


@pytest.mark.parametrize(
    ("made_for", "outer", "edit", "message"),
    [
        ({"hidden_size": 128}, {}, dict, "assists a model of width 128, and this one's is 64"),
        ({"vocab_size": 104}, {}, dict, "104 tokens, and the model has 96"),
        ({"head_dim": 64}, {}, dict, "layer 0 reads 2 .* heads of 64 .* has 2 .* heads of 32"),
        ({"num_key_value_heads": 1}, {}, dict, "layer 0 reads 1 key and value heads"),
        ({"sliding_window": 9}, {}, dict, "window of 9, and the model has .* window of 5"),
        ({}, CLUSTERED | {"num_centroids": 7}, dict, "7 equal clusters of 96"),
        ({}, CLUSTERED, twice, "token_ordering must have each number below 96 once"),
        ({}, {"model_type": "other_assistant"}, dict, "unknown drafter 'other_assistant'"),
    ],
)
def test_an_assistant_of_another_model_is_refused(tmp_path, made_for, outer, edit, message):
    assistant = assistant_folder(tmp_path / "assistant", GEMMA | made_for, outer, edit)
    with pytest.raises(InputError, match=message):
        Model.load(folder_of(tmp_path / "target", GEMMA), "cpu", drafting=Drafting(model=assistant))


def test_an_assistant_needs_a_gemma_4(tmp_path, write_gguf):
    target = folder_of(tmp_path / "target", FAMILIES["gemma3"])
    for assistant in assistant_folder(tmp_path / "a", GEMMA), assistant_gguf(write_gguf, GEMMA):
        with pytest.raises(InputError, match="runs only beside its model"):
            Model.load(assistant, "cpu")
        with pytest.raises(InputError, match="the model is a gemma3"):
            Model.load(target, "cpu", drafting=Drafting(model=assistant))


def few_tokens(name):
    """An edit of a head, after which two random models often agree."""
    damping = np.where(np.arange(96) < 3, 1, 0.01)[:, None].astype(np.float32)
    return lambda tensors: tensors | {name: tensors[name] * damping}


class Plans:
    """Notes whose plans are asked for, and which are new.

    A stale plan of the assistant's would only spoil drafts, which no reply shows. So after the
    target has built one, the assistant's next cached plan must give what a fresh one gives.
    """

    def __init__(self, scheduler):
        self.asked, self.audits, self._due = set(), 0, False
        self._scheduler, self._plan, scheduler.plan = scheduler, scheduler.plan, self.plan

    def plan(self, key, build):
        built, whose = [], "assistant" if "HeadDrafter" in repr(key) else "target"
        plan = self._plan(key, lambda: built.append(True) or build())
        self.asked.add((whose, bool(built)))
        if whose == "target" or built or not self._due:
            self._due |= whose == "target" and bool(built)
            return plan

        def run(inputs):
            fresh, outputs = self._scheduler.compile(build()).run(inputs), plan.run(inputs)
            np.testing.assert_equal(outputs, fresh)
            self.audits, self._due = self.audits + 1, False
            return outputs

        return types.SimpleNamespace(run=run)


def greedy(engine, prompt, max_tokens):
    """A request that keeps the logits that it samples from."""
    rows = []

    def sampler(logits):
        rows.append(logits.copy())
        return logits.argmax()

    request = engine.submit(prompt, max_tokens=max_tokens, sampler=sampler)
    request.rows = rows
    return request


def test_neither_model_replays_a_plan_that_the_other_has_made_stale(tmp_path):
    """Requests come and go and the pools grow, so each model meets new shapes in its turn."""
    config = GEMMA | {"tie_word_embeddings": False, "max_position_embeddings": 1024}
    target = folder_of(tmp_path / "target", config, edit=few_tokens("lm_head.weight"))
    head = few_tokens("model.embed_tokens.weight")
    assistant = assistant_folder(tmp_path / "assistant", config, edit=head)
    waves = [[(60, 900)], [(5, 600), (30, 300), (69, 400)], [(9, 600), (40, 100)], [(20, 650)]]

    def serve(drafting):
        requests, steps = [], []
        options = {"split_mode": "tensor", "threads": 1, "parallel": 3, "drafting": drafting}
        with Model.load(target, "cpu+lazy,cpu+lazy", **options) as model:
            engine, plans = model.engine, Plans(model.engine._runner.scheduler)
            assert isinstance(model.engine._runner.scheduler.split, TensorParallel)
            for wave in waves:
                requests += (greedy(engine, TEXT[:length], reply) for length, reply in wave)
                while engine.running or engine.waiting:
                    plans.asked = set()
                    engine.step()
                    steps.append(plans.asked)
            assert engine.failed_steps == 0
        return requests, steps, plans.audits

    drafted, steps, audits = serve(Drafting(model=assistant, max_tokens=2, adaptive=False))
    for ours, plain in zip(drafted, serve(None)[0], strict=True):
        assert ours.tokens == plain.tokens
        np.testing.assert_array_equal(ours.rows, plain.rows)
    assert 0.1 < sum(x.accepted for x in drafted) / sum(x.drafted for x in drafted) < 0.9

    decoding = [asked for asked in steps if any(whose == "assistant" for whose, _ in asked)]
    builders = collections.Counter(
        " and ".join(sorted(x for x, new in asked if new)) for asked in decoding
    )
    assert len(decoding) >= 2000
    assert min(builders["target"], builders["assistant"], audits) >= 5
    assert builders[""] > 0.95 * len(decoding)
