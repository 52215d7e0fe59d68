"""Whole models, with nothing left to the CPU: a fallback's warning is an error in these tests."""

from pathlib import Path

import numpy as np
import pytest

from opdock_llm import Model
from opdock_llm.engine.inputs import Feed
from opdock_llm.model import open_runner
from opdock_testing.cases import FAMILIES, MODELS, folder_of, recorded, summary
from opdock_testing.folders import in_mxfp4
from opdock_testing.running import TOKENS, distance, token_by_token, whole

pytestmark = pytest.mark.usefixtures("needs_vulkan", "needs_cpu")

TOLERANCE = 2e-3
SAMPLES = sorted((Path(__file__).parents[4] / "shared" / "models").glob("*/expected.npz"))


def serve(model, prompts, max_tokens):
    """Each request's logits, with the same tokens fed back on every device."""
    seen = [[] for _ in prompts]

    def sampler(rows):
        return lambda logits: rows.append(logits.copy()) or 10 + len(rows)

    requests = [
        model.engine.submit(prompt, max_tokens=max_tokens, sampler=sampler(rows))
        for prompt, rows in zip(prompts, seen, strict=True)
    ]
    assert [len(list(request)) for request in requests] == [max_tokens] * len(prompts)
    return np.array(seen), requests


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4moe", "lfm2", "phi2", "qwen35moe"])
def test_a_family_gives_the_logits_of_the_cpu(tmp_path, family):
    path = folder_of(tmp_path, FAMILIES[family])
    assert distance(whole(path, "vulkan"), whole(path)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("run", [whole, token_by_token])
@pytest.mark.parametrize(
    "name", ["gpt2", "gptoss", "lfm2moe", "ministral", "mistral3", "mixtral", "phi3"]
)
def test_a_model_gives_the_logits_of_transformers(tmp_path, name, run):
    logits = run(folder_of(tmp_path, MODELS[name]), "vulkan")
    assert distance(summary(logits), recorded(name)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("run", [whole, token_by_token])
def test_experts_in_mxfp4_are_read_in_place(tmp_path, run):
    path = folder_of(tmp_path, FAMILIES["gptoss"], edit=lambda tensors: in_mxfp4(tensors)[0])
    # A tiled matmul may round its activations to int8.
    assert distance(run(path, "vulkan"), whole(path, "reference")) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("run", [whole, token_by_token])
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.parent.name)
def test_a_sample_beside_the_repository_gives_its_logits(sample, run):
    expected = np.load(sample)
    logits = run(sample.with_name("model.gguf"), "vulkan", expected["tokens"].tolist())
    assert distance(logits, expected["logits"]) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["layer", "tensor"])
@pytest.mark.parametrize(
    "model",
    ["qwen35moe", *(path.parent for path in SAMPLES)],
    ids=lambda x: getattr(x, "name", "generated"),
)
def test_a_model_shared_with_the_cpu_gives_its_logits(tmp_path, model, mode):
    path = model / "model.gguf" if isinstance(model, Path) else folder_of(tmp_path, FAMILIES[model])
    got = whole(path, "cpu,vulkan", split_mode=mode, tensor_split="1,2")
    assert abs(got - whole(path)).max() < TOLERANCE


@pytest.mark.slow
def test_experts_on_the_cpu_give_the_same_logits(tmp_path):
    path = folder_of(tmp_path, FAMILIES["qwen3moe"])
    with Model.load(path, "vulkan", kv_type="f32", threads=1, cpu_moe=True) as model:
        assert distance(model.logits(TOKENS), whole(path)) < TOLERANCE
        on_gpu, on_cpu = model.planned.plan.model.schedule(1).explain().split("\ncpu: ")
    assert "attention" in on_gpu
    assert "matmul_experts" in on_cpu
    assert "matmul_experts" not in on_gpu


@pytest.mark.parametrize("without", ["", "mapping"])
def test_a_decode_step_is_one_submission(tmp_path, open_vulkan, driver, without):
    path = folder_of(tmp_path, FAMILIES["qwen35moe"])
    with open_runner(path, open_vulkan(without)) as (runner, _):
        assert not runner.plan.schedule(1).notes
        sequence = runner.cache.begin()
        runner.extend(sequence, TOKENS[:1])
        driver.calls.clear()
        for token in TOKENS[1:6]:
            assert runner.run([Feed(sequence, [token])]).row(0).candidates
        assert driver.calls.count("vkQueueSubmit") == 5
        assert "vkCmdDispatch" not in driver.calls


@pytest.mark.slow
def test_g5_an_embedding_and_a_cache_past_the_buffer_range(tmp_path, open_vulkan):
    limit = 128 << 20
    rows = limit // (4 * 512)
    config = FAMILIES["qwen3"] | {
        "num_hidden_layers": 1,
        "hidden_size": 512,
        "vocab_size": rows + 9,
    }
    config |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 512}
    path, rng = folder_of(tmp_path, config), np.random.default_rng(0)
    options = {"kv_type": "f32", "state_budget": 3 * limit}
    with (
        Model.load(path, open_vulkan(max_buffer=limit), **options) as model,
        Model.load(path, "cpu", **options) as reference,
    ):
        for count in range(1, 9):
            # The last token's row is in the embedding's last piece.
            prompts = [[rng.integers(rows), rows + 5] for _ in range(count)]
            got, expected = (serve(x, prompts, 1 + count // 8)[0] for x in (model, reference))
            assert distance(got, expected) < TOLERANCE
        assert model.engine._runner.cache.used_bytes > 2 * limit  # The keys alone are past it.


def test_g5_as_it_was_reported(tmp_path):
    """Gemma 4 with experts, four slots and a q8_0 cache: two requests in turn share a prefix."""
    config = FAMILIES["gemma4moe"] | {"max_position_embeddings": 1 << 18}
    path, prefix = folder_of(tmp_path, config), TOKENS * 6
    options = {"kv_type": "q8_0", "parallel": 4, "state_budget": 600 << 20}
    with Model.load(path, "vulkan", **options) as model:
        first, _ = serve(model, [prefix], 3)
        second, (request,) = serve(model, [[*prefix, 11, 12, 40, 41]], 3)
        assert request.cached_tokens >= len(prefix)
    for logits, prompt in (first, prefix), (second, [*prefix, 11, 12, 40, 41]):
        with Model.load(path, "cpu", **options) as cold:
            # A value near the middle of two quants may round either way on the two devices.
            assert distance(logits, serve(cold, [prompt], 3)[0]) < 10 * TOLERANCE
