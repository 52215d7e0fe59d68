"""`cache_reuse`: cached runs of tokens move to their new positions after an edit."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opdock_llm import Model
from opdock_llm.cache.shifting import find_matches
from opdock_testing import write_model
from opdock_testing.cases import FAMILIES, folder_of

TEXT = np.random.default_rng(0).integers(96, size=200).tolist()
EDITS = {
    "deletion": (TEXT[:30] + TEXT[45:], 30 + 154),
    "insertion": (TEXT[:30] + [1, 2, 3] * 25 + TEXT[30:], 30 + 169),
    "two changes": ([*TEXT[:30], 1, 1, 1, *TEXT[31:100], 2, *TEXT[120:]], 30 + 69 + 79),
    "a new start": ([1, *TEXT[5:]], 194),
    "a swap": (TEXT[:10] + TEXT[100:] + TEXT[10:100], 199),
}


def run(model, prompt, **options):
    """The logits after a prompt, and how many of its tokens came from the cache."""
    rows = []
    request = model.engine.submit(
        prompt, max_tokens=1, sampler=lambda row: rows.append(row.copy()) or 0, **options
    )
    list(request)
    return rows[0], request.cached_tokens


def load(folder, device="cpu", **options):
    return Model.load(folder, device, kv_type="f32", threads=1, **options)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """Its keys and values depend on no earlier token, so a right shift changes no logit."""
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
    config = FAMILIES["llama"] | {"num_hidden_layers": 1, "rope_parameters": rope}
    return folder_of(tmp_path_factory.mktemp("one"), config | {"max_position_embeddings": 512})


@pytest.mark.parametrize("split_mode", [None, "tensor"])
def test_shifted_keys_are_those_of_their_new_positions(one_layer, split_mode):
    with load(
        one_layer, ["cpu", "reference"] if split_mode else "cpu", split_mode=split_mode
    ) as model:
        for edited, reused in EDITS.values():
            model.engine.evict()
            run(model, TEXT)
            logits, cached = run(model, edited, cache_reuse=20)
            assert cached == reused
            np.testing.assert_allclose(logits, run(model, edited, cache=False)[0], atol=1e-4)


def test_shifted_state_never_serves_an_exact_request(tmp_path):
    config = FAMILIES["llama"] | {"max_position_embeddings": 512}
    edited, reused = EDITS["two changes"]
    with load(folder_of(tmp_path, config)) as model:
        exact, _ = run(model, edited, cache=False)
        run(model, TEXT)
        assert run(model, edited, cache_reuse=20, cache_salt="another's")[1] == 0
        shifted, cached = run(model, edited, cache_reuse=20)
        assert cached == reused
        assert not np.array_equal(shifted, exact)
        assert run(model, [*edited, 5], cache_reuse=20)[1] == len(edited)

        logits, cached = run(model, edited)
        assert cached == 33
        assert np.array_equal(logits, exact)
        assert np.array_equal(run(model, TEXT)[0], run(model, TEXT, cache=False)[0])


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_sliding_and_recurrent_state_is_never_shifted(family, tmp_path):
    with load(write_model(family, tmp_path)) as model:
        run(model, TEXT[:60])
        logits, cached = run(model, TEXT[:5] + TEXT[10:60], cache_reuse=4)
        assert cached == 0
        assert not model.engine.can_shift
        assert np.array_equal(logits, run(model, TEXT[:5] + TEXT[10:60], cache=False)[0])


def test_an_unrelated_prompt_is_not_pieced_together_from_single_tokens(one_layer):
    with load(one_layer) as model:
        run(model, TEXT)
        assert run(model, TEXT[::-1], cache_reuse=1)[1] < 5
        assert run(model, [*TEXT[:9], *TEXT[12:17], 1, *TEXT[20:25], 1], cache_reuse=4)[1] == 9 + 5


def test_with_little_memory_the_tokens_are_computed(one_layer):
    with load(one_layer, context=300, parallel=3) as model:
        prompts = [edited for edited, _ in EDITS.values()]
        plain = [list(model.engine.submit(x, max_tokens=9, cache=False)) for x in prompts]
        run(model, TEXT)
        requests = [model.engine.submit(x, max_tokens=9, cache_reuse=8) for x in prompts]
        assert list(map(list, requests)) == plain
        assert model.engine.failed_steps == 0
        model.engine.evict()
        assert model.engine.state_used == 0


@given(st.lists(st.integers(0, 2)), st.lists(st.integers(0, 2)), st.integers(1, 6))
def test_matches_are_true_and_in_order(tokens, cached, least):
    matches = find_matches(tokens, cached, 0, least)
    for start, source, length in matches:
        assert length >= least
        assert tokens[start : start + length] == cached[source : source + length]
    assert all(a.start + a.length <= b.start for a, b in itertools.pairwise(matches))
