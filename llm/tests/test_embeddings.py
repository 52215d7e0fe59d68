import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from opdock import InputError, OutOfMemoryError, open_device
from opdock.simulated import Capped
from opdock_llm import Drafting, Model
from opdock_llm.modeling.pooling import Pooler
from opdock_llm.planning.report import describe_memory
from opdock_testing import cases, interrupts

from .engines import Metered
from .test_fixed_shapes import Compiler

pytestmark = pytest.mark.usefixtures("needs_cpu")

BERT = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
BERT |= {"num_attention_heads": 4, "max_position_embeddings": 152, "layer_norm_eps": 1e-4}
RNG = np.random.default_rng(0)
INPUTS = [RNG.integers(2, 96, length).tolist() for length in (5, 150, 1, 64, 65, 17, 3, 90, 8, 33)]


def load(path, device="cpu", **options):
    return Model.load(path, device, threads=1, **options)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def states(transformers, folder, inputs=INPUTS):
    return [
        *map(np.array, transformers("outputs", folder, "AutoModel", "last_hidden_state", inputs))
    ]


def with_modules(source, target, *modules, files=()):
    """A copy of a folder with sentence-transformers' files. A module is a name and its settings."""
    shutil.copytree(source, target)
    listed = [{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for at, (name, config) in enumerate(modules, 1):
        kind = name if "." in name else f"sentence_transformers.models.{name}"
        path = f"{at}_{name.rpartition('.')[2]}"
        listed.append({"name": str(at), "path": path, "type": kind})
        if config:
            (target / path).mkdir()
            (target / path / "config.json").write_text(json.dumps(config))
    for name, content in {"modules.json": listed, **dict(files)}.items():
        (target / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return target


@pytest.fixture(scope="module")
def bert(transformers, tmp_path_factory):
    transformers(
        "save_random", folder := tmp_path_factory.mktemp("bert"), "bert", BERT, "AutoModel"
    )
    return folder


@pytest.fixture(scope="module")
def bert_states(transformers, bert):
    return states(transformers, bert)


@pytest.fixture(scope="module")
def bert_vectors(bert):
    with load(bert) as model:
        return model.embed(INPUTS)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return cases.folder_of(tmp_path_factory.mktemp("llama"), cases.FAMILIES["llama"])


@pytest.mark.parametrize(
    ("kind", "changes", "loader"),
    [
        ("bert", {"hidden_act": "gelu_new"}, "AutoModelForMaskedLM"),
        ("roberta", {"type_vocab_size": 1}, "AutoModelForMaskedLM"),
        ("xlm-roberta", {"pad_token_id": 0, "hidden_act": "relu"}, "AutoModel"),
    ],
)
def test_an_encoder_has_the_states_of_transformers(transformers, tmp_path, kind, changes, loader):
    transformers("save_random", tmp_path, kind, BERT | changes, loader)
    with load(tmp_path, pooling="none") as model:
        expected = np.concatenate(states(transformers, tmp_path))
        np.testing.assert_allclose(model.embed(INPUTS), expected, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["roberta", "distilbert"])
def test_a_classifier_has_the_logit_of_transformers(transformers, tmp_path, kind):
    loader = "AutoModelForSequenceClassification"
    transformers("save_random", tmp_path, kind, BERT | {"num_labels": 1, "hidden_dim": 96}, loader)
    ((expected,),) = transformers("outputs", tmp_path, loader, "logits", INPUTS[:1])
    with load(tmp_path) as model:
        (text,) = model.embedder.encode(INPUTS[0], truncate=False)
        request, pooler = model.embedder.submit(text, ranks=True)
        assert list(request) == []
        assert model.embedder.score(pooler) == pytest.approx(expected, abs=1e-5)


def test_a_bare_encoder_gives_unit_means(bert_vectors, bert_states):
    assert bert_vectors.dtype == np.float32
    np.testing.assert_allclose(bert_vectors, [unit(x.mean(0)) for x in bert_states], atol=2e-6)


POOLED = {
    "cls": lambda x: x[0],
    "lasttoken": lambda x: x[-1],
    "max": lambda x: x.max(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, 1 + np.arange(len(x))),
}


@pytest.mark.parametrize(
    ("config", "modes"),
    [
        ({"pooling_mode": [*POOLED]}, POOLED),
        ({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}, ["cls", "lasttoken"]),
    ],
)
def test_a_folder_has_its_own_pooling_and_no_norm(bert, bert_states, tmp_path, config, modes):
    expected = [np.concatenate([POOLED[mode](x) for mode in modes]) for x in bert_states]
    with load(with_modules(bert, tmp_path / "m", ("Pooling", config))) as model:
        np.testing.assert_allclose(model.embed(INPUTS), expected, atol=5e-5)


def test_dense_comes_before_the_norm_and_options_override_the_folder(bert, bert_states, tmp_path):
    dense = {"activation_function": "torch.nn.modules.activation.Tanh", "bias": True}
    modules = ("Pooling", {"pooling_mode": "cls"}), ("Dense", dense), ("Normalize", None)
    folder = with_modules(bert, tmp_path / "m", *modules)
    weight, bias = (RNG.normal(0, 0.2, x).astype(np.float32) for x in [(24, 64), 24])
    tensors = {"linear.weight": weight, "linear.bias": bias}
    safetensors.numpy.save_file(tensors, folder / "2_Dense" / "model.safetensors")
    first, mean = (np.tanh(weight @ x + bias) for x in (bert_states[0][0], bert_states[0].mean(0)))
    with load(folder) as model:
        np.testing.assert_allclose(model.embed(INPUTS[0]), [unit(first)], atol=1e-5)
        np.testing.assert_allclose(
            model.embed(INPUTS[0], dimensions=7), [unit(first[:7])], atol=1e-5
        )
        assert model.embed([]).shape == (0, 24)
    scales = {-1: 1, 0: abs(mean).max() / 32760, 1: abs(mean).sum(), 3: np.linalg.norm(mean, 3)}
    for norm, scale in scales.items():
        with load(folder, pooling="mean", embd_normalize=norm) as model:
            np.testing.assert_allclose(model.embed(INPUTS[0]) * scale, [mean], atol=1e-5)


@pytest.mark.parametrize(
    ("modules", "files", "cause"),
    [
        ([("Pooling", {"pooling_mode": "mean"}), ("LayerNorm", None)], {}, "module LayerNorm is"),
        ([("their.Pooling", {"pooling_mode": "mean"})], {}, "module their.Pooling is not"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "the pooling 'median' is not supported"),
        ([("Pooling", {"pooling_mode_median": True})], {}, "'pooling_mode_median' is not"),
        ([("Pooling", None)], {}, "1_Pooling/config.json: this is missing"),
        ([], {"modules.json": "{"}, "modules.json: this must be a JSON list"),
        ([], {"modules.json": [{"type": "a", "path": ".."}]}, "must lie within the folder"),
        ([], {"sentence_bert_config.json": {"max_seq_length": "x"}}, "max_seq_length must be"),
    ],
)
def test_a_module_is_refused_by_name(bert, tmp_path, modules, files, cause):
    with pytest.raises(InputError, match=cause):
        load(with_modules(bert, tmp_path / "m", *modules, files=files))


def test_a_vector_has_the_same_bits_whatever_its_neighbours(bert, bert_vectors):
    with load(bert, parallel=3) as model:
        assert np.array_equal(model.embed(INPUTS[::-1]), bert_vectors[::-1])
        assert np.array_equal([model.embed([x])[0] for x in INPUTS], bert_vectors)


def test_inputs_share_steps_and_leave_no_state(bert):
    with Metered(open_device("cpu", threads=1)) as device, load(bert, device) as model:
        requests = [
            model.embedder.submit(x, ranks=False)[0]
            for x in model.embedder.encode(INPUTS[:8], truncate=False)
        ]
        assert not model.engine.step()
        assert [each.finish_reason for each in requests] == ["stop"] * 8
        assert device.peak == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"device": "cpu,cpu", "tensor_split": "1,1"},
        {"device": "cpu,cpu", "split_mode": "tensor"},
        {"device": "cpu+lazy"},
        {"device": "reference+minimal"},
    ],
    ids=str,
)
def test_an_encoder_runs_split_and_on_other_devices(bert, bert_vectors, options):
    with load(bert, context=64, **options) as model:
        np.testing.assert_allclose(model.embed(INPUTS[2:4]), bert_vectors[2:4], atol=2e-6)


def test_the_plan_holds_an_encoder_or_refuses_it(bert, bert_vectors):
    with load(bert, chunk=1) as model:
        reserved = model.planned.plan.model.budget.rooms.devices[0].model
        assert "hidden states to pool" in describe_memory(model.planned.plan)
    enough, half = (Capped(open_device("cpu", threads=1), reserved // n) for n in (1, 2))
    with enough, load(bert, enough, chunk=1, gpu_layers="all") as model:
        assert np.array_equal(model.embed(INPUTS), bert_vectors)
    with half, pytest.raises(OutOfMemoryError, match="not enough memory"):
        load(bert, half, gpu_layers="all")
    with pytest.raises(OutOfMemoryError, match="largest buffer"):
        load(bert, "cpu+cramped", gpu_layers="all")


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["mean", None])
def test_a_decoder_embeds_within_the_memory_that_was_planned(llama, pooling):
    options = {"pooling": pooling, "state_budget": 8 * 64 * 256, "chunk": 128, "gpu_layers": "all"}
    with load(llama, **options) as model:
        expected, budget = model.embed(INPUTS), model.planned.plan.model.budget
        planned = budget.rooms.devices[0].model + budget.total
    with (
        Capped(open_device("cpu", threads=1), planned) as device,
        load(llama, device, **options) as model,
    ):
        request = model.engine.submit(INPUTS[0], max_tokens=40)
        for count in range(len(INPUTS), 0, -1):
            assert np.array_equal(model.embed(INPUTS[:count]), expected[:count])
        assert (len(list(request)), model.engine.failed_steps) == (40, 0)


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["q8_0", "q4_0", "bf16"])
def test_rounded_weights_bring_in_no_neighbour(bert, llama, quant):
    for folder in bert, llama:
        with load(folder, quant=quant, pooling="mean") as model:
            assert np.array_equal([model.embed([x])[0] for x in INPUTS], model.embed(INPUTS))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_fixed_shapes_change_no_vector(request, kind):
    folder = request.getfixturevalue(kind)
    with load(folder, pooling="mean") as model:
        expected = model.embed(INPUTS)
    with Compiler(sizes=(1, 32)) as device, load(folder, device, pooling="mean") as model:
        assert np.array_equal(model.embed(INPUTS), expected)


def test_too_long_an_input_is_named_and_cut_only_on_request(bert, tmp_path):
    files = {"sentence_bert_config.json": {"max_seq_length": 64}}
    folder = with_modules(bert, tmp_path / "m", ("Pooling", {"pooling_mode": "mean"}), files=files)
    with load(folder) as model:
        with pytest.raises(InputError, match=r"input 1 has 65 tokens, but the limit is 64 \(-c"):
            model.embed(INPUTS[3:5])
        assert np.array_equal(model.embed(INPUTS[4], truncate=True), model.embed(INPUTS[4][:64]))
    with load(folder, context=100) as model:
        assert model.embed(INPUTS[3:5]).shape == (2, 64)


def test_bad_calls_name_their_cause(bert, llama):
    with load(bert) as model:
        calls = {
            "input 1 is empty": lambda: model.embed([[1], []]),
            "input 0 has token 96, outside": lambda: model.embed([[96]]),
            "input 0 must be text or a list of token ids": lambda: model.embed([[1.5]]),
            "inputs are texts or lists": lambda: model.embed(None),
            "dimensions must be from 1 to 64": lambda: model.embed([1], dimensions=65),
            "is no reranker": lambda: model.rerank("a", ["b"]),
            "is an encoder, so it has no logits": lambda: model.generate("a"),
            "cannot generate text": lambda: model.engine.submit([1]),
            "only embeds or reranks": lambda: model.logits([1]),
            "the drafter is an encoder": lambda: load(llama, drafting=Drafting(model=bert)),
            "no classifier": lambda: load(bert, pooling="rank"),
            "pooling must be one of": lambda: load(bert, pooling="max"),
        }
        for cause, call in calls.items():
            with pytest.raises(InputError, match=cause):
                call()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen35", "gemma3"])
def test_a_decoder_with_no_head_pools_as_transformers(transformers, tmp_path, family):
    config = cases.FAMILIES[family] | {"tie_word_embeddings": False}

    def bare(tensors):
        return {k.removeprefix("model."): x for k, x in tensors.items() if "lm_head" not in k}

    folder = cases.folder_of(tmp_path / "bare", config, edit=bare)
    expected = states(transformers, folder, INPUTS[:4])
    modules = ("Pooling", {"pooling_mode_lasttoken": True}), ("Normalize", None)
    with load(with_modules(folder, tmp_path / "m", *modules), kv_type="f32", chunk=32) as model:
        np.testing.assert_allclose(
            model.embed(INPUTS[:4]), [unit(x[-1]) for x in expected], atol=2e-5
        )
        with pytest.raises(InputError, match="saved with no head"):
            model.logits([1])
    with load(folder, kv_type="f32", pooling="mean", chunk=32) as model:
        means = [unit(x.mean(0)) for x in expected]
        np.testing.assert_allclose(model.embed(INPUTS[:4]), means, atol=2e-5)


@pytest.mark.parametrize("pooling", ["mean", pytest.param("last", marks=pytest.mark.slow)])
def test_a_decoder_embeds_and_generates_at_once_within_its_budget(llama, pooling):
    with load(llama, pooling=pooling) as model:
        vectors = [model.embed([x])[0] for x in INPUTS]
        reply = list(model.engine.submit(INPUTS[0], max_tokens=100))
    with load(llama, pooling=pooling, chunk=16, state_budget=4 * 64 * 256) as model:
        request = model.engine.submit(INPUTS[0], max_tokens=100)
        assert np.array_equal(model.embed(INPUTS), vectors)
        assert len(request.tokens) > 20
        assert list(request) == reply
        assert model.engine.state_allocated <= model.engine.state_budget


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_an_interrupt_spoils_no_later_vector(request, kind):
    with load(request.getfixturevalue(kind), pooling="mean", chunk=16) as model:

        def embed():
            return model.embed([INPUTS[0], INPUTS[5]])

        expected, visits = embed(), interrupts.lines_of(embed)
        for point in interrupts.points(visits, always={"embedding.py"}, sample=10):
            interrupts.interrupt(embed, point)
            assert np.array_equal(embed(), expected), point
            assert (model.engine.step(), model.engine.state_used) == (False, 0)


def test_a_cancelled_input_leaves_the_engine(llama):
    with load(llama, chunk=16) as model:
        request = model.engine.pool(INPUTS[1], Pooler(("mean",), 150))
        assert model.engine.step()
        request.cancel()
        assert (request.finish_reason, model.engine.state_used) == ("cancelled", 0)


MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "New York City is famous for the Metropolitan Museum of Art.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Où est le café? 北京欢迎你 🙂",
    "Berlin is well known for its museums. " * 9,
]


def test_all_minilm_agrees_with_transformers(published, transformers):
    texts = [*TEXTS, " "]
    expected = [unit(x.mean(0)) for x in states(transformers, published(MINILM), texts)]
    with load(published(MINILM)) as model:
        np.testing.assert_allclose(model.embed(texts), expected, atol=2e-6)
        assert np.array_equal(model.embed(QUERY), model.embed(model.tokenizer.encode(QUERY)))
        with pytest.raises(InputError, match="input 1 has 302 tokens, but the limit is 256"):
            model.embed(["a", "a " * 300])
        with pytest.raises(InputError, match="input 0 has more than 512 tokens"):
            model.embed("a " * 10**7)
        assert np.array_equal(model.embed("a " * 10**7, truncate=True), model.embed("a " * 254))


@pytest.mark.slow
@pytest.mark.parametrize("name", [MINILM, MARCO])
def test_a_folders_default_prompt_goes_before_a_text_or_a_query(published, tmp_path, name):
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    prompts = {"prompts": {"q": "query: "}, "default_prompt_name": "q"}
    files = {"config_sentence_transformers.json": prompts}
    files |= {"modules.json": modules} if name == MARCO else {}
    for each in published(name).iterdir():
        if each.name not in files:
            (tmp_path / each.name).symlink_to(each)
    for each, content in files.items():
        (tmp_path / each).write_text(json.dumps(content))

    def result(path, text):
        with load(path) as model:
            return model.rerank(text, TEXTS[:1]) if name == MARCO else model.embed(text)

    assert np.array_equal(result(tmp_path, QUERY), result(published(name), f"query: {QUERY}"))


def test_ms_marco_agrees_with_transformers(published, transformers):
    pairs, loader = [[QUERY, text] for text in TEXTS], "AutoModelForSequenceClassification"
    expected = np.ravel(transformers("outputs", published(MARCO), loader, "logits", pairs))
    with load(published(MARCO)) as model:
        np.testing.assert_allclose(scores := model.rerank(QUERY, TEXTS), expected, atol=5e-5)
        assert scores.argmax() == 1
        with pytest.raises(InputError, match="document 1, with the query, has 520 tokens"):
            model.rerank(QUERY, ["a", "a " * 510])
        with pytest.raises(InputError, match="is loaded as a reranker"):
            model.embed("a")


def test_a_decoder_reranks_by_its_template(tiny_llama):
    yes_and_no = RNG.normal(0, 0.2, (2, 64)).astype(np.float32)
    template = {"tokenizer.chat_template.rerank": "<s>Q: {query} D: {document}</s>"}
    path = tiny_llama({"pooling_type": 4}, {"cls.output.weight": yes_and_no}, metadata=template)
    with load(path, pooling="last", embd_normalize=-1, context=64) as model:
        text = model.tokenizer.encode("Q: a D: the </s>", add_special=False)
        yes, no = np.exp(yes_and_no @ model.embed([259, *text, 260])[0])
        np.testing.assert_allclose(model.rerank("a", ["the </s>"]), [yes / (yes + no)], rtol=1e-5)
        with pytest.raises(InputError, match="document 0, with the query, has 110 tokens"):
            model.rerank("a", ["x" * 100])
        assert model.rerank("a", ["x" * 100], truncate=True) == model.rerank("a", ["x" * 54])


def converted(llama_cpp_source, folder, path):
    script = llama_cpp_source / "convert_hf_to_gguf.py"
    subprocess.run(
        [sys.executable, script, folder, "--outtype", "f32", "--outfile", path], check=True
    )
    return path


@pytest.mark.slow
def test_minilms_gguf_agrees_with_its_folder_and_with_llama_cpp(
    published, llama_cpp_source, llama_cpp_tool, tmp_path
):
    path = converted(llama_cpp_source, published(MINILM), tmp_path / "model.gguf")
    command = [llama_cpp_tool("llama-embedding"), "-m", path, "-t", "1", "-p", "\n".join(TEXTS)]
    theirs = json.loads(subprocess.check_output([*command, "--embd-output-format", "array"]))
    with load(path) as model, load(published(MINILM)) as original:
        np.testing.assert_allclose(model.embed(TEXTS), original.embed(TEXTS), atol=1e-6)
        np.testing.assert_allclose(model.embed(TEXTS), theirs, atol=1e-3)  # Its GELU is tanh's.


@pytest.mark.slow
def test_a_gguf_with_no_pooler_reranks_only_on_request(published, llama_cpp_source, tmp_path):
    path = converted(llama_cpp_source, published(MARCO), tmp_path / "model.gguf")
    with pytest.raises(InputError, match=r"lacks cls\.weight.*its folder, or pass --reranking"):
        load(path)
    with pytest.warns(UserWarning, match=r"lacks cls\.weight"), load(path, pooling="rank") as model:
        assert model.rerank(QUERY, TEXTS).argmax() == 1
    with load(path, pooling="cls") as model, pytest.raises(InputError, match="is no reranker"):
        model.rerank(QUERY, TEXTS)


@pytest.mark.slow
def test_distilberts_gguf_scores_as_its_folder(transformers, published, llama_cpp_source, tmp_path):
    sizes = {"vocab_size": 30522, "num_labels": 1, "hidden_dim": 96, "layer_norm_eps": 1e-12}
    transformers(
        "save_random", tmp_path, "distilbert", BERT | sizes, "AutoModelForSequenceClassification"
    )
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(published(MARCO) / name, tmp_path)
    path = converted(llama_cpp_source, tmp_path, tmp_path / "model.gguf")
    with load(path) as model, load(tmp_path) as original:
        expected = original.rerank(QUERY, TEXTS)
        np.testing.assert_allclose(model.rerank(QUERY, TEXTS), expected, atol=1e-5)
