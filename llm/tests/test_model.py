import json

import gguf
import numpy as np
import pytest
import safetensors.numpy

from opdock import DeviceError, FallbackWarning, InputError, OutOfMemoryError, open_device
from opdock.backend import Declined
from opdock.simulated import Cramped, Faulty, Wrapper
from opdock_llm import Model
from opdock_llm.engine.inputs import Feed
from opdock_llm.files import read_gguf
from opdock_llm.model import open_runner
from opdock_llm.modeling.batch import bucket

pytestmark = pytest.mark.usefixtures("needs_cpu")

DEVICES = ["reference", "cpu", "cpu+minimal", "cpu+lazy", "cpu+cramped"]
TOKENS = np.random.default_rng(0).integers(256, size=150).tolist()


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def weights_of(path):
    return {name: w.dtype.decode(w.read()) for name, w in read_gguf(path).weights.items()}


def textbook(path, tokens, slowdown=1):
    """The tiny model's logits, with dense attention, complex rotations and nothing of opdock's."""
    w, count = {name: x.astype(float) for name, x in weights_of(path).items()}, len(tokens)
    turns = np.exp(1j * np.arange(count)[:, None, None] / 1e4 ** (np.arange(8) / 8) / slowdown)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    x = w["token_embd.weight"][tokens]
    for layer in "blk.0", "blk.1":
        h = norm(x, f"{layer}.attn_norm")
        q, k, v = (linear(h, f"{layer}.attn_{part}").reshape(count, -1, 16) for part in "qkv")
        q, k = ((y.view(complex) * turns).view(float) for y in (q, k))
        powers = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k.repeat(2, axis=1)) / 4))
        mixed = np.einsum(
            "hqk,khd->qhd", powers / powers.sum(-1, keepdims=True), v.repeat(2, axis=1)
        )
        x = x + linear(mixed.reshape(count, -1), f"{layer}.attn_output")
        gate, up = (
            linear(norm(x, f"{layer}.ffn_norm"), f"{layer}.ffn_{n}") for n in ("gate", "up")
        )
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.ffn_down")
    return linear(norm(x, "output_norm"), "output" if "output.weight" in w else "token_embd")


def logits_of(path, device="cpu", tokens=TOKENS, **options):
    with Model.load(path, device, **{"kv_type": "f32"} | options) as model:
        return model.logits(tokens)


@pytest.mark.parametrize("device", DEVICES)
def test_logits_are_the_textbooks(tiny_llama, device):
    path = tiny_llama()
    assert distance(logits_of(path, device), textbook(path, TOKENS)) < 1e-5


@pytest.mark.parametrize("form", ["", "model.gguf"])
@pytest.mark.parametrize("device", DEVICES)
def test_logits_are_those_of_transformers(shared, device, form):
    folder = shared / "models" / "llama"
    expected = np.load(folder / "expected.npz")
    assert distance(logits_of(folder / form, device, expected["tokens"]), expected["logits"]) < 1e-4


def test_biases_an_untied_head_linear_scaling_and_heads_by_layer(tiny_llama):
    rng = np.random.default_rng(1)
    shapes = {"output.weight": (261, 64), "blk.0.attn_k.bias": (32,), "blk.1.ffn_down.bias": (64,)}
    settings = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
    path = tiny_llama(
        settings | {"attention.head_count_kv": [2, 2]},
        {name: rng.normal(size=shape).astype(np.float16) for name, shape in shapes.items()},
    )
    assert distance(logits_of(path), textbook(path, TOKENS, slowdown=4)) < 1e-5


def test_a_folder_equals_its_gguf(tiny_llama, tmp_path):
    path, names = tiny_llama(), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    parts = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    parts |= {f"attn_{n}": f"self_attn.{n[0]}_proj" for n in ("q", "k", "v", "output")}
    parts |= {f"ffn_{n}": f"mlp.{n}_proj" for n in ("gate", "up", "down")}
    keys = [f"model.layers.{at}.{part}" for at in range(2) for part in parts.values()]
    weights, tensors = weights_of(path), {}
    for key in *keys, "model.embed_tokens", "model.norm":
        x = weights[f"{names.get_name(key)}.weight"]
        if key.endswith(("q_proj", "k_proj")):
            x = x.reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(x.shape)
        tensors[f"{key}.weight"] = x
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    config = {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "rope_scaling": None,
    }
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert distance(logits_of(tmp_path), logits_of(path)) < 1e-5


class NoQ5(Wrapper):
    def supports(self, step):
        return Declined("no q5_0") if "q5_0" in map(str, step.types) else super().supports(step)


def test_a_type_without_a_kernel_is_converted(tiny_llama):
    kind, name = gguf.GGMLQuantizationType.Q5_0, "blk.0.ffn_up.weight"
    path = tiny_llama(tensors={name: (gguf.quantize(weights_of(tiny_llama())[name], kind), kind)})
    with pytest.warns(FallbackWarning, match="q5_0"):
        assert distance(logits_of(path, NoQ5(open_device("cpu"))), textbook(path, TOKENS)) < 1e-5


@pytest.mark.parametrize("quant", ["f16", "q8_0", "q4_0"])
def test_logits_have_the_same_bits_in_any_batch(tiny_llama, quant):
    path, rng = tiny_llama(), np.random.default_rng(2)
    alone = logits_of(path, quant=quant, kv_type="f16", threads=1)
    with open_runner(path, "cpu+lazy", quant=quant, threads=3) as (runner, _):
        sequences = [runner.cache.begin() for _ in range(3)]
        while active := [s for s in sequences if len(s.tokens) < len(TOKENS)]:
            cuts = [slice(len(s.tokens), len(s.tokens) + rng.choice([1, 1, 2, 9])) for s in active]
            feeds = [Feed(s, TOKENS[c], len(TOKENS[c])) for s, c in zip(active, cuts, strict=True)]
            np.testing.assert_array_equal(
                runner.step(feeds), np.concatenate([alone[c] for c in cuts])
            )


def test_a_cache_and_a_table_larger_than_any_buffer_change_nothing(tiny_llama):
    path, tokens = tiny_llama(), TOKENS * 4
    with Cramped(open_device("cpu", threads=1), max_buffer=24 << 10) as device:
        np.testing.assert_array_equal(
            logits_of(path, device, tokens), logits_of(path, "cpu", tokens)
        )


def test_generation_follows_the_logits_and_reuses_nothing_wrongly(tiny_llama):
    with Model.load(tiny_llama(), "cpu") as model:
        for prompt in "the " * 70, "the " * 70 + "end", "the " * 65 + "other", "x":
            ids = model.tokenizer.encode(prompt)
            start = len(ids)
            for _ in range(5):
                ids.append(int(model.logits(ids)[-1].argmax()))
            reply = "".join(model.generate(prompt, max_tokens=5, temperature=0))
            assert reply == model.tokenizer.decode(ids[start:])


def test_an_encoded_chat_is_the_prompt_that_generate_has(tiny_llama):
    path = tiny_llama(metadata={"tokenizer.chat_template": "<s>{{ messages[0].content }}:"})
    chat = [{"role": "user", "content": "<s>"}]
    with Model.load(path, "cpu", gpu_layers="auto") as model:
        prompt = model.encode_chat(chat)
        assert prompt == [259, *b"<s>:"]
        reply = model.tokenizer.decode(model.engine.submit(prompt, max_tokens=4))
        assert reply == "".join(model.generate(chat, max_tokens=4, temperature=0))
        for bad, cause in ("hi", "a list of messages"), ([], "no messages"):
            with pytest.raises(InputError, match=cause):
                model.encode_chat(bad)


def test_a_last_message_of_the_assistants_is_continued_with_its_space(tiny_llama):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁a", "▁"]
    keys = {"model": "llama", "pre": "default", "tokens": pieces, "scores": [0.0] * 261}
    keys |= {"token_type": [2, 3, 3, *[6] * 256, 1, 1], "bos_token_id": 1, "eos_token_id": 2}
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = tiny_llama(metadata=metadata | {"tokenizer.chat_template": template})
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Once upon"}]
    with Model.load(path, "cpu") as model:
        for choice, ending, reply in (
            ({}, "Once upon", " a"),
            ({"prefill_assistant": False}, "Once upon;assistant:", "a"),
        ):
            assert model.tokenizer.decode(model.encode_chat(chat, **choice)).endswith(ending)
            pieces = model.generate(chat, max_tokens=1, logit_bias={259: 99}, **choice)
            assert "".join(pieces) == reply


def test_a_suppressed_token_is_never_generated(tiny_llama):
    path = tiny_llama(metadata={"tokenizer.ggml.suppress_tokens": [97]})
    with Model.load(path, "cpu") as model:
        assert "".join(model.generate("x", max_tokens=3, logit_bias={97: 999, 98: 99})) == "bbb"


def test_a_misspelt_setting_is_named(tiny_llama):
    with Model.load(tiny_llama(), "cpu") as model, pytest.raises(TypeError, match=r"'temp'.*top_k"):
        model.generate("x", temp=0)


def test_generation_stops_at_the_end_of_the_context(tiny_llama):
    with Model.load(tiny_llama({"context_length": 8}), "cpu") as model:
        assert list(model.generate("abcdef", seed=1)) == list(
            model.generate("abcdef", max_tokens=3, seed=1)
        )
        with pytest.raises(InputError, match="9 tokens exceed the model's context of 8"):
            model.generate("abcdefghi")


def test_a_failed_step_fails_one_call(tiny_llama):
    path = tiny_llama()
    with (
        Faulty(open_device("cpu"), run=2) as device,
        Model.load(path, device, kv_type="f32") as model,
    ):
        with pytest.raises(DeviceError):
            model.logits(TOKENS)
        np.testing.assert_array_equal(model.logits(TOKENS), logits_of(path))


@pytest.mark.parametrize("tokens", [[261], [-1], [0.5], [[1]], "text"])
def test_bad_tokens_are_refused(tiny_llama, tokens):
    with pytest.raises(InputError, match="token"):
        logits_of(tiny_llama(), tokens=tokens)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"block_count": None}, {}, "llama.block_count is missing"),
        ({"block_count": 2**30}, {}, "only 20 tensors"),
        ({"block_count": 1}, {}, "tensors for more"),
        ({"block_count": "two"}, {}, "positive whole number, not 'two'"),
        ({"attention.head_count": 0}, {}, "positive whole number"),
        ({"attention.head_count_kv": 3}, {}, "cannot share"),
        ({"attention.head_count_kv": [2]}, {}, "1 entries for 2 layers"),
        ({"embedding_length": 32}, {}, r"token_embd.weight is f32\[261, 64\]"),
        ({"rope.dimension_count": 18}, {}, "cannot turn 18"),
        ({"rope.scaling.type": "longrope"}, {}, "no tensor rope_factors_short.weight"),
        ({}, {"blk.1.ffn_up.weight": None}, "no tensor blk.1.ffn_up.weight"),
    ],
)
def test_a_model_that_contradicts_itself_is_refused(tiny_llama, settings, tensors, message):
    with pytest.raises(InputError, match=message):
        Model.load(tiny_llama(settings, tensors), "cpu")


def test_a_model_larger_than_memory_is_refused_with_the_numbers(tiny_llama, monkeypatch):
    monkeypatch.setattr("opdock.backend.MappedBuffer.host_memory", lambda: (1 << 30, 100 << 10))
    with pytest.raises(OutOfMemoryError, match=r"on cpu: needs .*weight 3.*100.0 KiB is free"):
        Model.load(tiny_llama(), "cpu")


def test_buckets_are_few_and_waste_little():
    assert all(count <= bucket(count) <= 1.5 * count for count in range(513))
    assert len({bucket(count) for count in range(1, 513)}) == 18
