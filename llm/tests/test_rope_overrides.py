"""The RoPE and YaRN flags, against the same values in a file and against llama-server."""

import numpy as np
import pytest

from opdock import InputError, cli
from opdock_llm import Model, RopeOverrides
from opdock_llm.commands.rope_flags import RopeFlags
from opdock_testing.cases import FAMILIES, SCALINGS, folder_of, gguf_of, scaled
from opdock_testing.running import TOKENS, TOLERANCE, distance, whole

from .serving.running import llama_server

pytestmark = pytest.mark.usefixtures("needs_cpu")

YARN = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64"
YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64}
BETAS = "--yarn-beta-fast 4 --yarn-beta-slow 0.25"


def rope_of(line):
    values = cli.application().commands["plan"].make_context("plan", line.split()).params
    return RopeFlags(**values).rope()


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.slow), "gemma3"])
@pytest.mark.parametrize(
    ("own", "flags", "keys"),
    [
        ({}, "--rope-freq-base 50", {"freq_base": 50.0}),
        ({}, "--rope-freq-scale 0.25", {"scaling.factor": 4.0}),
        ({}, f"{YARN} --yarn-attn-factor 1.25", YARN_KEYS | {"scaling.attn_factor": 1.25}),
        (YARN_KEYS, BETAS, {"scaling.yarn_beta_fast": 4.0, "scaling.yarn_beta_slow": 0.25}),
        (YARN_KEYS, "--yarn-ext-factor 0", {"scaling.type": "linear"}),
        (YARN_KEYS, "--rope-scaling none", {"scaling.type": "none"}),
    ],
)
def test_a_flag_is_the_same_as_its_key_in_the_file(write_gguf, family, own, flags, keys):
    """Neither reaches Gemma's sliding layers."""
    plain, written = (
        gguf_of(write_gguf, FAMILIES[family], {f"rope.{key}": x for key, x in each.items()})
        for each in (own, own | keys)
    )
    got = whole(plain, rope=rope_of(flags))
    np.testing.assert_array_equal(got, whole(written))
    assert distance(got, whole(plain)) > 10 * TOLERANCE


@pytest.mark.parametrize("scaling", ["llama3", "linear"])
def test_a_folder_takes_them_as_its_gguf_does(write_gguf, tmp_path, scaling):
    config, rope = (
        scaled(FAMILIES["llama"], SCALINGS[scaling]),
        rope_of(f"{YARN} --rope-freq-base 90"),
    )
    forms = folder_of(tmp_path, config), gguf_of(write_gguf, config)
    assert distance(*(whole(path, rope=rope) for path in forms)) < TOLERANCE


@pytest.mark.parametrize(
    ("flags", "context"),
    [
        ("--rope-freq-base 0 --rope-freq-scale 0 --yarn-ext-factor -1 --yarn-beta-fast -1", 2048),
        ("--rope-scale 4", 8192),
        ("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 1024", 4096),
    ],
)
def test_a_scale_lengthens_the_context(tiny_llama, flags, context):
    with Model.load(tiny_llama(), "cpu", threads=1, rope=rope_of(flags)) as model:
        assert model.engine.context_length == context


def test_an_override_that_the_scaling_does_not_use_gets_a_warning(tiny_llama):
    with pytest.warns(UserWarning, match="--yarn-orig-ctx: no effect"):
        whole(tiny_llama(), rope=RopeOverrides(scale=2, yarn_orig_ctx=64))


@pytest.mark.parametrize(
    "flags",
    [
        *("--rope-scaling ntk", "--rope-scale 0", "--rope-scale inf", "--rope-freq-base 1"),
        *("--rope-freq-base nan", "--yarn-ext-factor 2", "--yarn-orig-ctx -5"),
        *("--rope-freq-scale -1", "--rope-freq-scale 2 --rope-scale 2", "--yarn-beta-slow 0"),
    ],
)
def test_a_bad_value_is_refused_by_name(flags):
    with pytest.raises(InputError, match=flags.split()[0]):
        rope_of(flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--rope-freq-base 50 --rope-freq-scale 0.5 --yarn-attn-factor 1.25",
        f"{YARN} {BETAS}",
        f"{YARN} --yarn-ext-factor 0.5",
        "--rope-scale 3 --yarn-orig-ctx 64 --yarn-ext-factor 1",
    ],
)
def test_llama_server_gives_the_same_logits(tiny_llama, llama_cpp_tool, flags):
    path = tiny_llama({"feed_forward_length": 96})
    exact = "-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    with llama_server(llama_cpp_tool("llama-server"), "-m", path, *exact, *flags.split()) as peer:
        request = {"prompt": TOKENS, "n_predict": 1, "n_probs": 20}
        request["logit_bias"] = [[ord("a"), 100]]  # A part of a character gets no probabilities.
        answer = peer.ok("/completion", request)
    theirs = {x["id"]: x["logprob"] for x in answer["completion_probabilities"][0]["top_logprobs"]}

    def difference(**options):
        logits = whole(path, **options)[-1]
        return abs((logits - np.logaddexp.reduce(logits))[[*theirs]] - [*theirs.values()]).max()

    assert difference(rope=rope_of(flags)) < 1e-3 < 0.1 < difference()
