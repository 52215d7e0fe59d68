"""Qwen3.5's own head for multi-token prediction, as a drafter."""

import numpy as np
import pytest

from opdock import InputError
from opdock_llm import Drafting, Model
from opdock_llm.engine.drafting.head import HeadDrafter
from opdock_testing.cases import FAMILIES, FULL
from opdock_testing.conversion import convert
from opdock_testing.folders import one_by_one, random_tensors, write_folder
from opdock_testing.running import TOLERANCE, distance

from .seeing import models as seeing

pytestmark = pytest.mark.usefixtures("needs_cpu")

TEXT = np.random.RandomState(6).randint(3, 90, 62).tolist()
"""A draft after it crosses into a new page."""
ALWAYS = {"max_tokens": 4, "adaptive": False}
OWN = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}


def one_layer(config):
    return config | {"num_hidden_layers": 1, "layer_types": [FULL]}


def head_tensors(config):
    rng, width = np.random.RandomState(2), config["hidden_size"]
    shapes = dict.fromkeys(OWN, width) | {"fc": (width, 2 * width)}
    tensors = {f"mtp.{k}.weight": rng.normal(0, 0.1, x).astype("f4") for k, x in shapes.items()}
    for name, x in random_tensors(one_layer(config)).items():
        if name.startswith(("model.layers.", "model.norm.")):
            tensors[name.replace("model.", "mtp.")] = x
    return tensors


def folder_with_head(path, config, edit=dict):
    return write_folder(path, config, random_tensors(config) | edit(head_tensors(config)))


def gguf_with_head(write_gguf, config, *, alone=False):
    architecture, keys, tensors = convert(config, random_tensors(config))
    _, _, layer = convert(one_layer(config), random_tensors(one_layer(config)))
    block, own = f"blk.{config['num_hidden_layers']}.", head_tensors(config)
    head = {k.replace("blk.0.", block): x for k, x in layer.items() if k.startswith("blk.0.")}
    for key, name in (OWN | {"norm": "shared_head_norm"}).items():
        head[f"{block}nextn.{name}.weight"] = own[f"mtp.{key}.weight"] + (key != "fc")
    keys["block_count"] += 1
    keys = {f"{architecture}.{k}": x for k, x in (keys | {"nextn_predict_layers": 1}).items()}
    tensors = {k: x for k, x in tensors.items() if not (alone and k.startswith("blk."))}
    return write_gguf(keys, tensors | head, architecture=architecture)


def load(path, device="cpu", drafter=None, **options):
    drafting = Drafting(model=drafter, mtp=True, **ALWAYS)
    return Model.load(path, device, kv_type="f32", threads=1, drafting=drafting, **options)


def passes(monkeypatch, model, prompt, max_tokens):
    """A reply, and the length, token and logits of each pass of the head."""
    seen, predict = [], HeadDrafter.predict

    def recording(self, feeds, hidden):
        outputs, ((sequence, (token,), _),) = predict(self, feeds, hidden), feeds
        seen.append((list(sequence.tokens), token, outputs["logits"][0].copy()))
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(HeadDrafter, "predict", recording)
        return list(model.engine.submit(prompt, max_tokens=max_tokens)), seen


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_drafts_match_transformers(tmp_path, transformers, write_gguf, monkeypatch, family):
    """The last draft follows rejected ones, a prompt in chunks and a restored checkpoint."""
    config = FAMILIES[family]
    folder = folder_with_head(tmp_path / "model", config)
    layer = write_folder(tmp_path / "layer", one_layer(config), random_tensors(one_layer(config)))
    expected = {}
    whole, alone = (gguf_with_head(write_gguf, config, alone=x) for x in (False, True))
    for path, drafter in (folder, None), (whole, None), (whole, alone):
        with load(path, drafter=drafter, chunk=16) as model:
            list(model.engine.submit(TEXT[:40], max_tokens=1))
            _, seen = passes(monkeypatch, model, TEXT, 12)
            assert model.engine.drafted > model.engine.accepted
        for draft in seen[:4], seen[16:20]:
            text, tokens = draft[0][0], [token for _, token, _ in draft]
            if (key := (*text, *tokens)) not in expected:
                expected[key] = np.array(transformers("mtp_logits", folder, layer, text, tokens))
            assert distance(np.array([row for *_, row in draft]), expected[key]) < TOLERANCE


def head_logits(monkeypatch, *arguments, **options):
    with load(*arguments, **options) as model:
        return np.array([row for *_, row in passes(monkeypatch, model, TEXT, 6)[1]])


def test_a_published_folder_drafts_after_an_image(tmp_path, monkeypatch):
    """Its text model lies beside a tower, and its head has a matrix for each expert."""
    config = seeing.CONFIGS["qwen35moe"]
    text, head = config["text_config"], one_by_one(head_tensors(config["text_config"]))
    folder = seeing.folder_of(tmp_path / "published", config, lambda x: x | head)
    plain = folder_with_head(tmp_path / "plain", text)
    assert np.array_equal(head_logits(monkeypatch, folder), head_logits(monkeypatch, plain))

    def reply(model):
        prompt = [*TEXT[:5], model.image(seeing.picture(0, 40, 24)), 7]
        return list(model.engine.submit(prompt, max_tokens=8))

    with load(folder) as model, Model.load(folder, "cpu", kv_type="f32", threads=1) as alone:
        assert reply(model) == reply(alone)
        assert (model.engine.drafted > 0, model.engine.failed_steps) == (True, 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_what_llama_cpps_converter_writes(tmp_path, monkeypatch, llama_cpp_converts, family):
    folder = folder_with_head(tmp_path, FAMILIES[family] | {"mtp_num_hidden_layers": 1})
    whole, bare, head = (
        llama_cpp_converts(folder, *options).rename(tmp_path / f"{at}.gguf")
        for at, options in enumerate([(), ["--no-mtp"], ["--mtp"]])
    )
    expected = head_logits(monkeypatch, folder)
    for path, drafter in (whole, None), (bare, head):
        assert distance(head_logits(monkeypatch, path, drafter=drafter), expected) < TOLERANCE


def test_replies_are_those_without_drafting(tmp_path, monkeypatch):
    """Its picks are replaced, so that every number of drafted tokens is kept at some time."""
    folder = folder_with_head(tmp_path, FAMILIES["qwen35"])
    prompts = [TEXT, TEXT[:50], [*TEXT, 1], [5]]

    def rows(model):
        seen = [[] for _ in prompts]
        samplers = [lambda row, x=x: x.append(row.copy()) or len(x) % 3 for x in seen]
        requests = [
            model.engine.submit(x, max_tokens=70, sampler=y)
            for x, y in zip(prompts, samplers, strict=True)
        ]
        return list(map(list, requests)), np.array(seen).tobytes()

    with Model.load(folder, "cpu", kv_type="f32", threads=1) as model:
        expected = rows(model)
    rng = np.random.default_rng(0)
    monkeypatch.setattr(HeadDrafter, "pick", lambda *_: int(rng.integers(3)))
    for options in {}, {"context": 192, "parallel": 3}:
        with load(folder, **options) as model:
            assert rows(model) == rows(model) == expected
            assert model.engine.drafted > model.engine.accepted > 50
            assert model.engine.failed_steps == 0
            model.engine.evict()
            assert model.engine.state_used == 0


@pytest.mark.parametrize("split_mode", ["layer", "tensor"])
def test_a_split_model_drafts_alike(tmp_path, monkeypatch, split_mode):
    folder = folder_with_head(tmp_path, FAMILIES["qwen35"])
    split = head_logits(monkeypatch, folder, ["cpu", "reference"], split_mode=split_mode)
    assert distance(split, head_logits(monkeypatch, folder)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "edit", "message"),
    [
        ("qwen35", lambda x: {}, r"no MTP head for this model: there are no tensors mtp\.\*"),
        ("qwen35", lambda x: x | {"mtp.fc.weight": x["mtp.fc.weight"][:5]}, r"mtp\.fc\.weight is"),
        ("qwen35", lambda x: x | {"mtp.more.weight": x["mtp.norm.weight"]}, r"mtp\.more\.weight"),
        ("llama", lambda x: {}, "no MTP head of a llama; name a drafter with -md"),
    ],
)
def test_a_missing_or_damaged_head_is_refused(tmp_path, family, edit, message):
    with pytest.raises(InputError, match=message):
        load(folder_with_head(tmp_path, FAMILIES[family], edit))
