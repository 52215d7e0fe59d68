import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opdock import InputError, OpdockError
from opdock_llm.engine.filters import likeliest
from opdock_llm.engine.penalties import DryPenalty
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(PROBABILITIES).astype(np.float32)
UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}


def draw(logits, count, **settings):
    sampler = Sampler(Sampling(**UNFILTERED | settings))
    return [sampler(np.asarray(logits, np.float32)) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"top_k": 99, "temperature": 0.5}, [0, 1, 2, 3, 4]),
        ({"top_k": 2}, [1, 3]),
        ({"top_p": 0.8}, [1, 3, 4]),
        ({"top_p": 0}, [1]),
        ({"min_p": 0.2}, [0, 1, 3, 4]),
        ({"min_p": 1}, [1]),
        ({"top_k": 3, "top_p": 0.8}, [1, 3]),  # Top-p is a share of what top-k left...
        ({"min_p": 0.3, "top_p": 0.8}, [1, 3, 4]),  # ...and not of what min-p leaves.
        ({"min_p": 0.5, "temperature": 5}, [1, 3]),  # The filters do not see the temperature.
        ({"top_n_sigma": 1.5}, [1, 3, 4]),
        ({"top_n_sigma": 1.5, "top_k": 4}, [1, 3, 4]),  # The deviation is that of every logit.
        ({"typical_p": 0.2}, [3]),
        ({"typical_p": 0.5}, [1, 3]),
        ({"xtc_probability": 1, "xtc_threshold": 0.12}, [0, 2, 4]),
        ({"xtc_probability": 1, "xtc_threshold": 0.35}, [0, 1, 2, 3, 4]),
    ],
)
def test_the_distribution(settings, kept):
    expected = np.zeros(5)
    expected[kept] = PROBABILITIES[kept] ** (1 / settings.get("temperature", 1))
    counts = np.bincount(draw(LOGITS, 3000, **settings), minlength=5)
    assert np.flatnonzero(counts).tolist() == kept
    np.testing.assert_allclose(counts / 3000, expected / expected.sum(), atol=0.03)


def test_typical_and_xtc_change_a_greedy_reply():
    assert set(draw(LOGITS, 9, temperature=0, typical_p=0.2)) == {3}
    tokens = draw(LOGITS, 1000, temperature=0, xtc_probability=0.3, xtc_threshold=0.2)
    assert (tokens.count(1), tokens.count(3)) == pytest.approx((700, 300), abs=50)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.6}, {"typical_p": 0.6}])
def test_a_long_vocabulary_is_drawn_from_as_a_short_one(settings):
    logits, ids = np.full(5000, -math.inf), [0, 1023, 1024, 4096, 4999]
    logits[ids] = LOGITS
    assert draw(logits, 200, **settings) == [ids[at] for at in draw(LOGITS, 200, **settings)]


def dry_by_definition(tokens, pieces, sampling):
    """Each token's penalty, by trying every place in the window."""
    last_n, breakers = sampling.dry_penalty_last_n, sampling.dry_sequence_breakers
    texts = ["".join(pieces[x] for x in tokens[:n]) for n in range(len(tokens) + 1)]
    counts = [
        sum(text.startswith(x, at) for x in breakers for at in range(len(text))) for text in texts
    ]
    unbroken, window = (
        len(tokens) - counts.index(counts[-1]),
        tokens[-last_n if last_n > 0 else 0 :],
    )
    penalties = np.zeros(len(pieces))
    for at, token in list(enumerate(window))[1:]:
        lengths = range(min(at, unbroken) + 1)
        length = max(n for n in lengths if window[at - n : at] == window[len(window) - n :])
        excess = length - sampling.dry_allowed_length
        if excess >= 0 and not any(text in pieces[token] for text in breakers):
            penalties[token] = max(penalties[token], 0.8 * 1.75**excess)
    return penalties


@given(
    st.lists(st.sampled_from([0, 0, 0, 0, 1, 1, 1, 2, 3, 4]), max_size=30),
    st.integers(0, 30),
    st.sampled_from([-1, 1, 5, 64]),
    st.integers(0, 3),
)
def test_dry_is_as_defined(tokens, prompt, last_n, allowed):
    pieces = ["a", "b", "x:", "<", "/>"]
    sampling = Sampling(
        dry_multiplier=0.8,
        dry_penalty_last_n=last_n,
        dry_allowed_length=allowed,
        dry_sequence_breakers=[":", "</"],
    )
    dry = DryPenalty(sampling, tokens[:prompt], lambda token: pieces[token].encode())
    for token in tokens[prompt:]:
        dry.add(token)
    dry.apply(logits := np.zeros(5, np.float32))
    np.testing.assert_allclose(-logits, dry_by_definition(tokens, pieces, sampling), rtol=1e-6)


def test_dry_ends_a_loop_of_any_length():
    sampling = Sampling(0, dry_multiplier=0.01, dry_penalty_last_n=-1)
    assert Sampler(sampling, [1] * 50_000)(LOGITS) == 3


def test_ties_go_to_the_lower_id():
    logits = [0, 2, 2, 2, 1]
    assert set(draw(logits, 50, temperature=0)) == {1}
    assert set(draw(logits, 50, top_k=2)) == {1, 2}


@pytest.mark.parametrize("size", [5, 511, 512, 5000])
def test_the_likeliest_are_those_of_a_stable_sort(size):
    logits = np.random.default_rng(0).integers(300, size=size).astype(np.float32)
    logits[-1], logits[: size // 2] = 1000, -math.inf
    for count in 1, 5, min(size, 256), size:
        assert (
            likeliest(logits, count).tolist() == np.argsort(-logits, stable=True)[:count].tolist()
        )


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"presence_penalty": 2}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.8}, [0, 1, 0, 1, 0]),
        ({"repeat_penalty": 2}, [0, 1, 0, 0, 0]),
        ({"logit_bias": {0: -math.inf, 2: 2}}, [2] * 5),
    ],
)
def test_penalties_and_biases(settings, tokens):
    assert draw([3, 2.5, 0.9], 5, temperature=0, **settings) == tokens


@pytest.mark.parametrize("window", [-1, 0, 1, 3, 64, 1000])
def test_the_repeat_penalty_covers_just_the_last_n_tokens(window):
    rng = np.random.default_rng(0)
    tokens = rng.integers(300, size=100).tolist()
    sampler = Sampler(Sampling(temperature=0, repeat_penalty=9, repeat_last_n=window), tokens)
    favourites = rng.random(300)
    for _ in range(100):
        logits = (1 + favourites + rng.random(300) / 100).astype(np.float32)
        expected = logits.copy()
        expected[tokens if window < 0 else tokens[::-1][:window]] /= 9
        tokens.append(sampler(logits))
        assert tokens[-1] == expected.argmax()


@pytest.mark.parametrize("temperature", [0, 1])
def test_adjustments_reach_tokens_far_down_a_long_vocabulary(temperature):
    rng = np.random.default_rng(0)
    bias = {int(id): float(rng.integers(-9, 9)) for id in rng.integers(5000, size=30)}
    filters = {"temperature": temperature, "top_k": 5, "seed": 1}
    penalties = {"presence_penalty": -2, "frequency_penalty": 1, "repeat_penalty": 0.5}
    sampler = Sampler(Sampling(**filters, **penalties, logit_bias=bias), [7, 7, 8])
    plain, reply = Sampler(Sampling(**filters)), []
    for _ in range(200):
        logits = (rng.integers(-4000, 4000, 5000) / 512).astype(np.float32)
        whole, counts = logits.copy(), np.bincount(reply, minlength=5000)
        whole[list(bias)] += list(bias.values())
        recent = [7, 7, 8, *reply][-64:]
        whole[recent] *= np.where(whole[recent] > 0, 2, 0.5)
        reply.append(sampler(logits))
        assert reply[-1] == plain(whole + 2 * (counts > 0) - counts)


def test_only_the_repeat_penalty_sees_the_prompt():
    logits = np.array([3, 2.5], np.float32)
    assert Sampler(Sampling(0, presence_penalty=2), [0])(logits) == 0
    assert Sampler(Sampling(0, repeat_penalty=2), [0])(logits) == 1


@pytest.mark.parametrize("top_k", [0, 3])
def test_a_token_whose_logit_is_minus_infinity_never_comes(top_k):
    assert set(draw([-math.inf, 0, -math.inf, 0], 50, top_k=top_k, temperature=1e30)) == {1, 3}


class Cycle:
    """A constraint that bans each of the five tokens in turn."""

    def __init__(self, length=0):
        self.length = length

    def allows(self, token):
        return self.allowed()[token]

    def allowed(self):
        return np.arange(5) != self.length % 5

    def advance(self, token):
        self.length += 1

    def copy(self):
        return Cycle(self.length)


def test_a_draw_that_is_rewound_leaves_no_trace():
    penalties = {"frequency_penalty": 1, "repeat_penalty": 2, "repeat_last_n": 3}
    sampling = Sampling(**UNFILTERED, **penalties, dry_multiplier=1, xtc_probability=0.5)
    steady, rewound = (Sampler(sampling, [1, 3], constraint=Cycle()) for _ in range(2))
    reply = []
    for _ in range(40):
        state = rewound.rng_state()
        rewound(LOGITS)
        rewound.rewind(state, reply)
        reply.append(rewound(LOGITS))
    assert reply == [steady(LOGITS) for _ in reply]


def test_a_seed_fixes_the_draws():
    assert draw(LOGITS, 50, seed=1) == draw(LOGITS, 50, seed=1) != draw(LOGITS, 50, seed=2)
    assert draw(LOGITS, 50, seed=None) != draw(LOGITS, 50, seed=None)


@pytest.mark.parametrize("temperature", [5e-324, 1, 1e30])
def test_extremes_do_not_overflow(temperature):
    assert set(draw([-3e38, 3e38, 0], 20, temperature=temperature)) == {1}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite(bad, temperature):
    with pytest.raises(OpdockError, match="NaN or infinite"):
        draw([1, bad], 1, temperature=temperature)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, math.nan) for name in UNFILTERED),
        *((name, -1) for name in UNFILTERED),
        ("temperature", math.inf),
        ("temperature", "1"),
        ("top_k", 1.5),
        ("top_p", 1.1),
        ("min_p", 2),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(InputError, match=f"{name} must be"):
        Sampling(**{name: value})
