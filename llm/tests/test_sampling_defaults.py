"""A model's own sampling settings, which lie below flags, arguments and request fields."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from opdock import InputError
from opdock_llm import Model
from opdock_llm.engine.sampling import Sampling
from opdock_llm.files import read_folder, read_gguf
from opdock_llm.model.sampling_defaults import SamplingDefaults

from .serving.running import in_process

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.fixture
def gguf_with(tiny_llama):
    return lambda **keys: tiny_llama(metadata={f"general.sampling.{k}": keys[k] for k in keys})


@pytest.fixture
def folder_defaults(tmp_path):
    def read(**config):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        return SamplingDefaults(read_folder(tmp_path, weights=False))

    return read


def reply(model, **settings):
    return "".join(model.generate("hello", max_tokens=24, seed=1, **settings))


def test_generate_run_and_serve_follow_the_file_unless_told(gguf_with, tiny_llama, opdock):
    with Model.load(tiny_llama(), "cpu") as plain:
        greedy, varied = reply(plain, temperature=0), reply(plain, temperature=8, top_k=40)
    assert greedy != varied
    with Model.load(path := gguf_with(top_k=1, temp=8.0), "cpu") as model:
        assert (reply(model), reply(model, top_k=40)) == (greedy, varied)

    shown = opdock("run", path, "-dev", "cpu", "-p", "hello", "-n", 24, "--seed", 1).stdout
    assert shown.splitlines() == f"{greedy}\n".splitlines()

    with in_process(path, "-dev", "cpu", "--no-warmup", "--top-k", 40) as server:
        request = {"prompt": "hello", "max_tokens": 24, "seed": 1}
        answers = [server.ok("/v1/completions", request | more) for more in ({}, {"top_k": 1})]
        assert [answer["choices"][0]["text"] for answer in answers] == [varied, greedy]


def test_every_key_of_a_gguf_has_its_field(gguf_with):
    keys = {"temp": 0.5, "top_p": 0.75, "min_p": 0.25, "penalty_repeat": 1.5, "penalty_last_n": 9}
    assert SamplingDefaults(read_gguf(gguf_with(**keys, top_k=-1))).under() == Sampling(
        temperature=0.5, top_k=0, top_p=0.75, min_p=0.25, repeat_penalty=1.5, repeat_last_n=9
    )


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({"eos_token_id": 2, "temperature": None}, {}, {}),
        ({"do_sample": True, "temperature": 0.6}, {"top_p": None}, {"temperature": 0.6}),
        ({"do_sample": False, "temperature": 0.6}, {}, {"temperature": 0}),
        ({"do_sample": False}, {"temperature": 1}, {"temperature": 1}),
        ({"top_k": None}, {}, {"top_k": 0}),
        ({"top_k": 20}, {"top_k": 0}, {"top_k": 0}),
        ({"top_k": "damaged"}, {"top_k": 5}, {"top_k": 5}),
        ({"repetition_penalty": 1.1}, {}, {"repeat_penalty": 1.1, "repeat_last_n": -1}),
        ({"repetition_penalty": 1.1}, {"repeat_penalty": 1.2}, {"repeat_penalty": 1.2}),
        (
            {"repetition_penalty": 1.1},
            {"repeat_last_n": 9},
            {"repeat_penalty": 1.1, "repeat_last_n": 9},
        ),
        ({"top_k": 50.0}, {}, {"top_k": 50}),
    ],
)
def test_a_generation_config_means_what_it_does_in_transformers(
    folder_defaults, config, given, expected
):
    assert folder_defaults(**config).under(given) == Sampling(**expected)


@pytest.mark.parametrize(
    "config",
    [{"top_k": 1.5}, {"top_k": True}, {"top_p": 95}, {"temperature": "0.6"}, {"do_sample": "no"}],
)
def test_a_damaged_value_is_named_with_its_file(folder_defaults, config):
    with pytest.raises(InputError, match=f"generation_config.json: {next(iter(config))} is dam"):
        folder_defaults(**config).under()


def test_a_damaged_value_spoils_only_generation(gguf_with):
    with Model.load(gguf_with(temp=float("nan")), "cpu") as model:
        assert model.logits([1]).any()
        with pytest.raises(InputError, match=r"model\.gguf: general\.sampling\.temp is damaged"):
            reply(model)


def test_what_cannot_be_applied_is_said(gguf_with, folder_defaults):
    with pytest.warns(UserWarning, match="recommends penalty_alpha = 0.9, num_beams = 4, which"):
        folder_defaults(penalty_alpha=0.9, num_beams=4)
    with pytest.warns(UserWarning, match=r"sampling\.mirostat = 2, general\.sampling\.sequence"):
        SamplingDefaults(read_gguf(gguf_with(mirostat=2, sequence="temperature;top_k")))
    usual = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"
    with warnings.catch_warnings(action="error"):
        folder_defaults(typical_p=1.0, num_beams=1, bad_words_ids=None)
        SamplingDefaults(read_gguf(gguf_with(mirostat=0, mirostat_tau=5.0, sequence=usual)))


def test_the_manuals_page_is_current():
    docs = Path(__file__).parents[2] / "docs"
    generated = subprocess.check_output([sys.executable, docs / "generate_sampling.py"], text=True)
    assert generated == (docs / "sampling.md").read_text("utf-8"), "see its first lines"
