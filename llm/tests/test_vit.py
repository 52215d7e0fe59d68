"""CLIP and SigLIP towers: the files that hold them, their tiling, and their tiles in the engine."""

import contextlib
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opdock import InputError, UnavailableError, installed, open_device
from opdock_llm import Model
from opdock_llm.cache.pools import Sequence
from opdock_llm.chat import ChatTemplate
from opdock_llm.model.pictures import Picture
from opdock_llm.model.viewer import length_of
from opdock_llm.modeling.images import Spans
from opdock_llm.planning.drafting import Drafting
from opdock_testing.cases import FAMILIES, summary
from opdock_testing.running import TOKENS, TOLERANCE, distance

from . import test_server_images as served
from .seeing import vits
from .seeing.models import picture, saved
from .seeing.prompts import blank_png
from .seeing.vits import IDS, MODELS, folder_of, mmproj, recorded, seen, swapped, text_gguf
from .serving.running import in_process
from .test_vision import adding, without
from .test_vision_engine import Watched, assert_as_if_alone, finished, start, text

pytestmark = pytest.mark.usefixtures("needs_cpu")

TILED = ["smolvlm", "lfm2", "llava 1.6"]


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def files(write_gguf, byte_level_metadata):
    return {
        name: (text_gguf(write_gguf, byte_level_metadata, model), mmproj(write_gguf, model))
        for name, model in MODELS.items()
    }


@pytest.fixture
def load(files):
    with contextlib.ExitStack() as stack:

        def load(name, device="cpu", **options):
            options = {"mmproj": files[name][1], "threads": 1} | options
            return stack.enter_context(Model.load(files[name][0], device, **options))

        yield load


def assert_as_recorded(name, path, **options):
    assert distance(summary(seen(path, **options)[2]), recorded(name)) < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_both_forms_give_the_logits_that_transformers_gave(tmp_path, files, name):
    assert_as_recorded(name, folder_of(tmp_path, MODELS[name]))
    assert_as_recorded(name, files[name][0], mmproj=files[name][1], chunk=32)


def spare_layer(tensors):
    """LLaVA's tower as other converters write it: all its layers, and a last norm."""
    last = {k.replace("blk.1", "blk.2"): x for k, x in tensors.items() if "blk.1" in k}
    return tensors | last | adding("v.post_ln.weight")({}) | adding("v.post_ln.bias")({})


@pytest.mark.parametrize(
    ("name", "keys", "edit"),
    [
        ("llava", {"projector_type": None}, dict),
        ("llava", {}, swapped),
        ("gemma3", {}, swapped),
        ("smolvlm", {"vision.projector.scale_factor": None}, swapped),
        ("lfm2", {}, adding("v.blk.3.ln1.weight")),
        (
            "llava 1.6",
            {"vision.mm_patch_merge_type": None, "vision.image_aspect_ratio": None},
            lambda tensors: {k.replace("model.image", "v.image"): x for k, x in tensors.items()},
        ),
    ],
)
def test_an_mmproj_from_another_converter(write_gguf, files, name, keys, edit):
    tower = mmproj(write_gguf, MODELS[name].but(keys=keys), edit)
    assert_as_recorded(name, files[name][0], mmproj=tower)


@pytest.mark.slow
def test_a_llava_tower_with_a_last_norm_is_run_as_llama_cpp_runs_it(write_gguf, load):
    """It skips the last layer, unless the file names a feature layer."""
    every = MODELS["llava"].but(keys={"vision.block_count": 3})
    towers = every, every.but(keys={"vision.feature_layer": [2]})
    models = [load("llava", mmproj=mmproj(write_gguf, x, spare_layer)) for x in towers]
    implied, named, unnormed = (x.logits([x.image(picture(0))]) for x in (*models, load("llava")))
    assert np.array_equal(implied, named)
    assert distance(implied, unnormed) > 0.01


def test_ollama_s_gemma_3_has_its_tower_inside(tmp_path, write_gguf, byte_level_metadata):
    model = MODELS["gemma3"].but(images={"image_mean": None, "image_std": None})
    names = {
        r"vision_tower\.vision_model(\.embeddings)?": "v",
        r"encoder\.layers": "blk",
        r"self_attn\.out_proj": "attn_output",
        r"self_attn\.(.)_proj": r"attn_\1",
        "projection_weight": "projection.weight",
        "multi_modal_projector": "mm",
    }
    tensors = {}
    for name, x in vits.tower_tensors(model.config).items():
        for old, new in names.items():
            name = re.sub(old, new, name)
        tensors[name] = x + name.endswith("soft_emb_norm.weight")
    keys = vits.vision_keys(model) | {"vision.num_channels": 3, "mm.tokens_per_image": 16}
    path = text_gguf(write_gguf, byte_level_metadata, model, keys, tensors)
    expected = seen(folder_of(tmp_path, model))[2]
    for tower in True, path:
        assert distance(seen(path, mmproj=tower)[2], expected) < TOLERANCE


@pytest.mark.slow
def test_a_folder_from_tinyllava_factory(tmp_path):
    """It has names of its own and no processor, and drops the first patch as if it were a class."""
    phi = FAMILIES["phi2"] | {"vocab_size": max(IDS.values()) + 1}
    config = {"text_config": phi, "tie_word_embeddings": False}
    plain = MODELS["tinyllava"].but(
        config | {"vision_feature_select_strategy": "default"},
        images={"image_mean": None, "image_std": None},
    )
    own = {"model_type": "tinyllava", "connector_type": "mlp2x_gelu", "hidden_size": 64}
    own |= {"vision_feature_select_strategy": "patch", "image_aspect_ratio": "square"}

    def renamed(tensors):
        names = {"vision_tower": "vision_tower._vision_tower"}
        names |= {"multi_modal_projector.linear_1": "connector._connector.0"}
        names |= {"multi_modal_projector.linear_2": "connector._connector.2"}
        return {re.sub("|".join(names), lambda x: names[x[0]], k): x for k, x in tensors.items()}

    folder = folder_of(tmp_path / "factory", plain.but(own), renamed)
    for name in "preprocessor_config.json", "processor_config.json":
        (folder / name).unlink()
    ids, _, logits = seen(folder)
    assert sum(id < 0 for id in ids) == 3 * 15
    assert np.array_equal(logits, seen(folder_of(tmp_path / "plain", plain))[2])


def test_lfm2_s_first_folders_stop_at_their_feature_layer(tmp_path):
    """transformers' own `lfm2_vl` ignores that setting."""

    def logits(name, edit=dict, kind="lfm2-vl", layers=3):
        folder = folder_of(tmp_path / name, MODELS["lfm2"], edit)
        config = {"model_type": kind, "vision_feature_layer": -2}
        config = MODELS["lfm2"].but(config, {"num_hidden_layers": layers}).config
        (folder / "config.json").write_text(json.dumps(config))
        return seen(folder, [picture(0, 20, 20)])[2]

    def two_layers(tensors):
        return {k: x for k, x in tensors.items() if "encoder.layers.2." not in k}

    expected = logits("today", two_layers, "lfm2_vl", 2)
    assert np.array_equal(logits("all stored"), expected)
    assert np.array_equal(logits("those used", two_layers), expected)


def square_ffn(tensors):
    return {k: x[:32, :32] if "ffn" in k and x.ndim == 2 else x for k, x in tensors.items()}


@pytest.mark.parametrize(
    ("name", "keys", "edit", "cause"),
    [
        ("gemma3", {"vision.image_size": 40}, dict, "100 patches, but it has 64 position"),
        ("gemma3", {"vision.projector.scale_factor": 3}, dict, "cannot merge in squares of 3"),
        ("gemma3", {}, square_ffn, "ffn_up and ffn_down are square"),
        ("gemma3", {}, without("v.blk.1.attn_k.bias"), "no tensor blk.1.attn_k.bias"),
        ("gemma3", {}, adding("v.pre_ln.weight"), "v.pre_ln.weight is not supported"),
        ("smolvlm", {"vision.attention.head_count": 5}, dict, "among 5 heads"),
        ("smolvlm", {"vision.preproc_image_size": 4096}, dict, "65536 tiles"),
        ("smolvlm", {"vision.block_count": 4}, dict, "no tensor blk.3.ln1.weight"),
        ("lfm2", {"vision.preproc_tile_size": 20}, dict, "tile_size of 20"),
        ("lfm2", {"vision.preproc_max_tiles": 2**31}, dict, "2 to 2147483648 tiles"),
        ("lfm2", {"vision.image_resize_algo": "area"}, dict, "'area' is not supported"),
        ("lfm2", {}, without("mm.input_norm.weight"), "no tensor mm.input_norm.weight"),
        ("llava", {"projector_type": "ldpv2"}, dict, "unknown projector 'ldpv2'"),
        ("llava", {}, adding("mm.3.weight"), "more than the two layers"),
        ("llava", {"vision.feature_layer": [1, 2]}, dict, r"mm.0.weight is f32\[64, 32\]"),
        ("llava", {"vision.image_aspect_ratio": "anyres"}, dict, "'anyres' is not supported"),
        ("llava 1.6", {"vision.image_grid_pinpoints": [16, 32, 16]}, dict, "not pairs"),
        ("llava 1.6", {"vision.image_grid_pinpoints": [16, 2**30]}, dict, "more than 256"),
        ("llava 1.6", {}, without("model.image_newline"), "no tensor image_newline"),
    ],
)
def test_a_damaged_or_unsupported_mmproj_is_refused(write_gguf, load, name, keys, edit, cause):
    with pytest.raises(InputError, match=cause):
        load(name, mmproj=mmproj(write_gguf, MODELS[name].but(keys=keys), edit))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llava", {"vision": {"model_type": "pixtral"}}, "'pixtral' is not supported"),
        ("llava", {"vision": {"hidden_act": "relu"}}, "hidden_act .* 'relu'"),
        ("llava", {"config": {"vision_feature_layer": 9}}, "9, are not among its 3 layers"),
        ("llava", {"images": {"size": {"shortest_edge": 20}}}, "size .* is not supported"),
        ("gemma3", {"images": {"do_pan_and_scan": True}}, "do_pan_and_scan"),
        ("gemma3", {"config": {"mm_tokens_per_image": 256}}, "too few for 256 tokens"),
        ("smolvlm", {"images": {"max_image_size": {"longest_edge": 8}}}, "max_image_size"),
        ("lfm2", {"images": {"image_std": "red"}}, "image_std"),
    ],
)
def test_an_unsupported_folder_lends_no_tower(tmp_path, load, name, changes, cause):
    with pytest.raises(InputError, match=cause):
        load(name, mmproj=folder_of(tmp_path, MODELS[name].but(**changes)))


def test_a_tower_is_for_its_own_family(load, files):
    with pytest.raises(InputError, match="it is for lfm2, and not llama"):
        load("smolvlm", mmproj=files["lfm2"][1])


def test_an_old_smolvlm_mmproj_says_that_it_is_not_split(write_gguf, load):
    old = mmproj(write_gguf, MODELS["smolvlm"].but(keys={"vision.preproc_image_size": None}))
    with pytest.warns(UserWarning, match="no clip.vision.preproc_image_size.*tokens 68 splits"):
        assert len(load("smolvlm", mmproj=old).image(picture(0))._tiles) == 1
    assert len(load("smolvlm", mmproj=old, image_max_tokens=68).image(picture(0))._tiles) == 13


@pytest.mark.parametrize("name", TILED)
@pytest.mark.parametrize("most", [20, *slow(None, 60)])
def test_any_shape_keeps_to_the_tower_s_tables_and_the_most_tokens(load, name, most):
    encoder = load(name, image_max_tokens=most).prompter.viewer.encoder
    rows = encoder.max_tiles * encoder.max_tokens + bool(encoder.newline)
    for size in itertools.product((1, 2, 7, 17, 50, 101, 999, 65_535), repeat=2):
        layout = encoder.layout(*size)
        assert 1 <= layout.embeddings <= (most or np.inf)
        assert max(run.stop for run in layout.tokens if run and isinstance(run, range)) <= rows
        assert all(encoder.tokens_in(x) <= encoder.max_tokens for x in layout[1::2] if x)
        low = encoder.layout(*size, max_side=512)
        assert (low.size, low.thumbnail) == (low.tile, None)


def test_a_fixed_square_says_that_it_cannot_shrink(load):
    with pytest.warns(UserWarning, match="at least 16 tokens, and not --image-max-tokens 9"):
        assert len(load("gemma3", image_max_tokens=9).image(picture(0))) == 16


@pytest.mark.parametrize("fitting", ["pad", "square"])
def test_a_thin_image_makes_no_huge_one(write_gguf, load, monkeypatch, fitting):
    keys = {"vision.image_aspect_ratio": fitting}
    model = load("llava", mmproj=mmproj(write_gguf, MODELS["llava"].but(keys=keys)))
    encoder, sizes = model.prompter.viewer.encoder, []
    resized = encoder.resized
    monkeypatch.setattr(encoder, "resized", lambda x, y: sizes.extend([x.size, y]) or resized(x, y))
    for size in (65_535, 1), (1, 65_535):
        assert model.image(picture(0, *size)).pixels.shape == (16, 16, 3)
    assert max(map(np.prod, sizes)) <= 65_535


@pytest.mark.parametrize("name", TILED)
def test_too_many_tiles_are_refused_by_the_first_headers(load, monkeypatch, name):
    viewer, asked = load(name).prompter.viewer, []
    tokens = Picture.tokens
    monkeypatch.setattr(Picture, "tokens", lambda *x: asked.append(x) or tokens(*x))
    with pytest.raises(InputError, match="exceed the context of 4,096"):
        viewer.read([Picture(blank_png(500, 500))] * 100_000)
    assert len(asked) < 200


def test_an_image_of_tiles_is_one_item_with_one_row_of_logits(load):
    model = load("lfm2")
    image = model.image(picture(0, 96, 48))
    assert (image.pixels.shape, image.rows, image.columns) == ((24, 48, 3), 3, 6)
    assert len(image) == 2 * (1 + 9) + 1 + 2 * 4
    assert len(model.logits([*TOKENS[:3], image, 1])) == 5


def test_a_template_that_reads_only_parts_gets_text_as_one(load):
    """LLaVA's published template would silently drop a message that is a string."""
    source = (
        "{% for m in messages %}{{ m.role }}: "
        "{% for x in m.content | selectattr('type', 'equalto', 'image') %}<image>{% endfor %}"
        "{% for x in m.content | selectattr('type', 'equalto', 'text') %}"
        "{% generation %}{{ x.text }}{% endgeneration %}{% endfor %}"
        "{% endfor %}"
    )
    template = ChatTemplate(source, load("llava").prompter.vocabulary)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert template.render(chat) == "user: aassistant: b"
    assert template.render(chat, continue_final_message=True) == "user: aassistant: b"


def photo(seed, last_pixel=None):
    """No tiled family resizes it, so a pixel changes one tile and the thumbnail."""
    pixels = picture(seed, 48, 48)
    if last_pixel:
        pixels.putpixel((47, 47), last_pixel)
    return pixels


@pytest.mark.parametrize("name", ["lfm2", *slow("smolvlm", "gemma3")])
def test_g3_an_image_is_keyed_by_all_its_tiles(load, name):
    model, before = load(name, chunk=16), text(70)
    images = [photo(0, (value,) * 3) for value in (0, 255, 0)]
    requests = [finished(model, [*before, image, *text(5)]) for image in images]
    first, other, same = (request.cached_tokens for request in requests)
    assert (first, same) == (0, requests[0].length - 1)
    assert other <= len(before)
    assert model.engine._tower.runs == 2
    assert not np.array_equal(requests[0].rows[0], requests[1].rows[0])
    assert_as_if_alone(requests, load(name))


@pytest.mark.parametrize("name", ["lfm2", "gemma3", *slow("smolvlm", "llava 1.6")])
def test_g3_a_prompt_that_ends_at_an_image_restores(load, name):
    """Where a model needs checkpoints, none lies within the image."""
    model, prompt = load(name, chunk=16), [*text(60), photo(0)]
    requests = [finished(model, x, 1) for x in (prompt, prompt, [*prompt, 1])]
    end = requests[0].length
    repeated = 60 if name in ("lfm2", "gemma3") else end - 1
    assert [request.cached_tokens for request in requests] == [0, repeated, end]
    assert_as_if_alone(requests, load(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm2", "gemma3", "llava 1.6"])
def test_requests_with_tiles_take_turns_and_draft(load, files, name):
    drafting = Drafting(model=files[name][0], ngram=True, max_tokens=3, adaptive=False)
    model = load(name, "cpu+lazy", context=400, parallel=4, chunk=32, drafting=drafting)
    prompts = [[*text(9 * x, x), photo(x), *text(x, x), photo(x + 1)] for x in range(5)]
    requests = [start(model, prompt, 60) for prompt in prompts]
    while model.engine.step():
        assert model.engine.state_allocated <= model.engine.state_budget
    assert model.engine.failed_steps == 0
    assert_as_if_alone(requests, load(name))


def test_g3_four_clients_of_lfm2_reuse_prompts_that_end_at_an_image(files):
    path, tower = files["lfm2"]
    bias = {"logit_bias": {"97": 100}}

    def client(number):
        turns = []
        for seed in 0, 1 + number:  # All share the first image.
            shown = ["Look at this picture, and then say what it shows.", saved(photo(seed))]
            for question in [], [f"Client {number} asks."], []:
                chat = served.asking(*shown, *question)
                turns.append((chat, *served.answer(peer, chat, **bias)))
        return turns

    flags = "--parallel", 4, "--ubatch-size", 32, "--device", "cpu+lazy", "-t", 1
    with in_process("--model", path, "--mmproj", tower, *flags) as peer:
        with ThreadPoolExecutor(4) as clients:
            turns = [turn for each in clients.map(client, range(4)) for turn in each]
        for chat, reply, _ in turns:
            assert (reply, 0) == served.answer(peer, chat, cache_prompt=False, **bias)
        assert peer.metrics()["failed_steps_total"] == 0
    with Model.load(path, "cpu", threads=1, mmproj=tower) as model:
        prompt = model.encode_chat(turns[0][0])
        end = length_of(prompt[: prompt.index(IDS["<|image_end|>"])])
    assert all(cached >= end for at, (*_, cached) in enumerate(turns) if at % 3)


@pytest.mark.parametrize("name", ["lfm2", *slow("llava 1.6")])
def test_g4_no_number_of_tiles_takes_more_than_the_plan(load, name):
    taken = []
    for options in {}, {"mmproj": False}:
        with Watched(open_device("cpu", threads=1)) as device:
            model = load(name, device, threads=None, **options)
            taken.append(loaded := device.taken.copy())
            if tower := model.engine._tower:
                planned, counts = tower.plan.memory[0], set()
                for size in (150, 100), (1, 1), (900, 3), (64, 64):
                    counts.add(len((image := model.image(picture(0, *size)))._tiles))
                    sequence = Sequence(images=Spans.split([image])[1])
                    while not tower.allows(sequence, 1)[1]:
                        tower.serve([sequence])
                assert max(counts) == tower.plan.tower.encoder.max_tiles
                assert device.taken == loaded
            model.close()
    assert planned / 2 < taken[0].total() - taken[1].total() <= planned


@pytest.mark.slow
@pytest.mark.parametrize("device", ["reference", "cpu+lazy+cramped", "cpu+minimal"])
@pytest.mark.parametrize("name", ["lfm2", "llava 1.6"])
def test_g5_awkward_devices_see_the_same(files, name, device):
    """A cramped device holds the tiles' embeddings in segments."""
    assert_as_recorded(
        name, files[name][0], device=device, mmproj=files[name][1], chunk=32, parallel=1
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "lfm2", "llava 1.6"])
def test_vulkan_sees_the_same(files, lacking, name):
    try:
        installed().resolve("vulkan")
    except (InputError, UnavailableError) as error:
        lacking(str(error))
    path, tower = files[name]
    logits = (seen(path, device=device, mmproj=tower)[2] for device in ("vulkan", "cpu"))
    assert distance(*logits) < 2e-3
