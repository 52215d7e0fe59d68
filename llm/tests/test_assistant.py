"""Gemma 4's assistant, which drafts from the target's own cache."""

import collections
import json
import os

import numpy as np
import pytest

from opdock import InputError, Scheduler
from opdock_llm import Drafting, Model
from opdock_llm.batch import Feed
from opdock_llm.parts import open_parts

from .architectures.assistants import CLUSTERED, RECORD, assistant_folder, assistant_gguf
from .architectures.cases import FAMILIES, folder_of, gguf_of, summary
from .architectures.running import TOLERANCE, distance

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
    with open_parts(target, device, kv_type="f32", threads=1, drafting=drafting) as parts:
        decoder, (drafter,), rows = parts.decoder, parts.speculator.drafters, []
        hidden = decoder.run([Feed(sequence := decoder.begin(), text)])["hidden"]
        assert decoder.memory.reserve(sequence, 1)
        for token in DRAFT:
            outputs = drafter.predict([Feed(sequence, [token])], hidden)
            hidden, (scores,) = outputs["hidden"], outputs["logits"]
            rows.append(np.full(decoder.architecture.vocab_size, scores.min() - 1))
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


def test_neither_model_replays_a_plan_that_the_other_has_made_stale(tmp_path, monkeypatch):
    """Requests come and go and the pools grow, so each model meets new shapes in its turn."""
    config = GEMMA | {"tie_word_embeddings": False, "max_position_embeddings": 1024}
    target = folder_of(tmp_path / "target", config, edit=few_tokens("lm_head.weight"))
    head = few_tokens("model.embed_tokens.weight")
    assistant = assistant_folder(tmp_path / "assistant", config, edit=head)
    built, step_plans, plan = [], [], Scheduler.plan

    def watched(scheduler, key, build):
        built.clear()
        found = plan(scheduler, key, lambda: built.append(True) or build())
        step_plans.append(("assistant" if "Assistant" in repr(key) else "target", bool(built)))
        return found

    def serve(drafting, lengths):
        """Each request's logits, and each step's plans: whose each was, and whether it was new."""
        requests, steps, devices = [], [], "cpu+lazy,cpu+lazy"
        options = {"split_mode": "tensor", "threads": 1, "parallel": 3, "drafting": drafting}
        with Model.load(target, devices, **options) as model:
            for wave in lengths:
                requests += (greedy(model.engine, TEXT[:prompt], reply) for prompt, reply in wave)
                while model.engine.running or model.engine.waiting:
                    step_plans.clear()
                    model.engine.step()
                    steps.append(set(step_plans))
            assert model.engine.failed_steps == 0
        return requests, steps

    def greedy(engine, prompt, reply):
        rows = []
        request = engine.submit(
            prompt, max_tokens=reply, sampler=lambda row: rows.append(row.copy()) or row.argmax()
        )
        request.rows = rows
        return request

    monkeypatch.setattr(Scheduler, "plan", watched)
    waves = [[(60, 900)], [(5, 600), (30, 300), (69, 400)], [(9, 900), (40, 100)], [(20, 900)]]
    drafted, steps = serve(Drafting(model=assistant, most=2, paced=False), waves)
    for ours, plain in zip(drafted, serve(None, waves)[0], strict=True):
        assert ours.tokens == plain.tokens
        np.testing.assert_array_equal(ours.rows, plain.rows)
    assert 0.1 < sum(x.accepted for x in drafted) / sum(x.drafted for x in drafted) < 0.9

    decoding = [plans for plans in steps if any(name == "assistant" for name, _ in plans)]
    builders = collections.Counter(frozenset(n for n, new in plans if new) for plans in decoding)
    print(len(decoding), builders)
    assert len(decoding) >= 2000
    assert min(builders[frozenset([name])] for name in ("target", "assistant")) >= 2
    assert builders[frozenset()] > 0.95 * len(decoding)
