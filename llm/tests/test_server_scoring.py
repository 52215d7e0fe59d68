"""`echo` with `logprobs`, by which evaluators score a prompt."""

import json
import os
import subprocess

import numpy as np
import pytest

from .serving.models import END, FIRST_ADDED, random_model
from .serving.running import in_thread

pytestmark = pytest.mark.usefixtures("needs_cpu")

SCORED = {"model": "any", "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}


@pytest.fixture(scope="module")
def server(write_gguf, byte_level_metadata):
    keys = {"add_bos_token": True, "bos_token_id": FIRST_ADDED}
    with in_thread(random_model(write_gguf, byte_level_metadata, "llama", **keys)) as peer:
        yield peer


def logprobs_of(model, tokens):
    """The logprob of each token after the first."""
    logits = model.logits(tokens[:-1]).astype(np.float64)
    return logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)


def test_each_prompt_has_its_logprobs_even_if_it_is_cached(server):
    prompts = [list(range(150)), [5, 6], [7]]
    for _ in range(2):
        choices = server.client().completions.create(prompt=prompts, **SCORED).choices
        for prompt, choice in zip(prompts, choices, strict=True):
            first, *known, _ = choice.logprobs.token_logprobs
            assert first is choice.logprobs.top_logprobs[0] is None
            np.testing.assert_allclose(known, logprobs_of(server.model, prompt), atol=1e-6)


def test_an_end_token_has_the_last_logprob(server):
    (choice,) = server.ok("/v1/completions", SCORED | {"prompt": [5, 6], "logit_bias": {END: 99}})[
        "choices"
    ]
    assert choice["logprobs"]["tokens"][2:] == ["<|im_end|>"]


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_offsets_point_into_the_text_and_a_stream_has_the_same(server, max_tokens):
    request = SCORED | {"prompt": "é the<|im_start|>he", "max_tokens": max_tokens}
    (whole,) = server.client().completions.create(**request).choices
    assert whole.logprobs.text_offset[:6] == [0, 0, 0, 1, 5, 17]
    chunks = [x.choices[0] for x in server.client().completions.create(**request, stream=True)]
    assert "".join(x.text for x in chunks) == whole.text
    for name, values in whole.logprobs:
        assert [each for x in chunks for each in getattr(x.logprobs, name)] == values


def test_too_many_logprobs_are_refused(server):
    body = SCORED | {"prompt": [1] * 4000, "n": 32, "logprobs": 20}
    status, answer = server.call("/v1/completions", body)
    assert (status, answer["error"]["param"]) == (400, "echo")


def test_a_request_chooses_its_own_cache_reuse(server):
    def cached(prompt, **fields):
        return server.complete(prompt, max_tokens=1, cache_salt="edits", **fields)["usage"][
            "prompt_tokens_details"
        ]["cached_tokens"]

    text = list(range(100))
    assert cached(text) == 0
    assert cached(text[:10] + text[20:], n_cache_reuse=16) == 89
    assert cached(text[:10] + text[20:]) == 10


QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Rome", "Paris"], "label": 1},
    {"text": "A week has seven", "choices": ["days", "green wheels"], "label": 0},
    {"text": "1, 2, 3, 4,", "choices": ["5", "11"], "label": 0},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices"}
    | {"doc_to_target": "label", "metric_list": [{"metric": "acc"}]},
    "reply": {"output_type": "generate_until", "doc_to_target": " {{choices[label]}}"}
    | {"generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 4}}
    | {"metric_list": [{"metric": "exact_match"}]},
}


@pytest.mark.slow
def test_lm_evaluation_harness_scores_a_real_model(smollm, tmp_path, lacking):
    program = os.environ.get("OPDOCK_TEST_LM_EVAL") or lacking("see .ci/slow-tools.sh for lm_eval")
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    for name, task in TASKS.items():
        task = task | source | {"task": name, "test_split": "test", "doc_to_text": "text"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    with in_thread(smollm) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        options = {"model": "local-completions", "model_args": f"model={smollm},base_url={url}"}
        options |= {"tasks": ",".join(TASKS), "include_path": tmp_path, "batch_size": 4}
        options |= {"output_path": tmp_path}
        arguments = [f"--{name}={value}" for name, value in options.items()]
        offline = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        subprocess.run([program, *arguments, "--log_samples"], env=offline, check=True, timeout=600)

        results = json.loads(next(tmp_path.rglob("results_*.json")).read_text())["results"]
        assert results["choice"]["acc,none"] == 1
        assert results["reply"]["exact_match,none"] >= 2 / 3
        encode = server.model.tokenizer.encode
        for line in next(tmp_path.rglob("samples_choice_*.jsonl")).read_text().splitlines():
            sample = json.loads(line)
            text, choices = sample["doc"]["text"], sample["doc"]["choices"]
            for choice, (total, _) in zip(choices, sample["filtered_resps"], strict=True):
                own = logprobs_of(server.model, encode(f"{text} {choice}"))[len(encode(text)) - 1 :]
                assert float(total) == pytest.approx(own.sum(), abs=1e-4)
