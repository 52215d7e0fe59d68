"""CLIP and SigLIP towers against transformers, from a chat's image files to its logits.

With OPDOCK_RECORD=1 these tests rewrite the recorded logits that the other tests compare against.
"""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest

from opdock_llm import Model
from opdock_testing.cases import summary
from opdock_testing.running import TOLERANCE, distance

from .seeing import vits
from .seeing.models import picture, saved
from .seeing.vits import MODELS, RECORD, folder_of, mmproj, seen, text_gguf

pytestmark = [pytest.mark.usefixtures("needs_cpu"), pytest.mark.slow]

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def oracle(transformers, tmp_path_factory):
    """Gives a chat's ids, with -1 for each embedding of an image, and the logits at some rows."""

    def path_of(data):
        (path := tmp_path_factory.mktemp("image") / "image").write_bytes(data)
        return path

    def run(folder, items, rows, *options):
        chat = vits.asking(*(path_of(x) if isinstance(x, bytes) else x for x in items))
        ids, logits = transformers("chat_logits", folder, chat, rows, *options)
        return ids, np.array(logits)

    return run


@pytest.fixture
def check(oracle, record_property):
    """Compares a model, given as for `seen`, with the folder that it came from."""

    def compare(folder, path=None, items=None, **options):
        ids, ends, logits = seen(path or folder, items, **options)
        expected_ids, expected = oracle(folder, items or vits.parts(), ends)
        assert np.maximum(ids, -1).tolist() == expected_ids
        record_property("furthest", float(abs(logits - expected).max()))
        assert distance(logits, expected) < TOLERANCE
        return expected

    return compare


@pytest.mark.parametrize("name", MODELS)
def test_a_model_and_its_record(tmp_path, check, name):
    expected = summary(check(folder_of(tmp_path, MODELS[name])))
    if os.environ.get("OPDOCK_RECORD"):
        record = json.loads(RECORD.read_text()) | {name: [float(f"{x:.7g}") for x in expected]}
        RECORD.write_text("{\n" + ",\n".join(f' "{k}": {x}' for k, x in record.items()) + "\n}\n")
    assert distance(vits.recorded(name), expected) < TOLERANCE / 10


_FULL = {"vision_feature_select_strategy": "full"}
_DEFAULT = {"vision_feature_select_strategy": "default"}
VARIANTS = {
    "cropped": MODELS["llava"].but(
        images={"image_processor_type": "CLIPImageProcessor", "do_pad": None},
        keys={"vision.image_aspect_ratio": "square"},
    ),
    "several layers": MODELS["llava 1.6"].but(
        {"vision_feature_layer": [-1, 0, 2]}, keys={"vision.feature_layer": [3, 0, 2]}
    ),
    "OpenCLIP": MODELS["llava"].but(vision={"hidden_act": "gelu"}, keys={"use_gelu": True}),
    "bicubic": MODELS["lfm2"].but(
        {"projector_use_layernorm": False},
        images={"resample": 3},
        keys={"vision.image_resize_algo": "bicubic"},
    ),
    "unsplit": MODELS["lfm2"].but(
        images={"do_image_splitting": False},
        keys={"vision.preproc_min_tiles": 1, "vision.preproc_max_tiles": 1},
    ),
    "part of a tile": MODELS["smolvlm"].but(
        images={"size": {"longest_edge": 40}}, keys={"vision.preproc_image_size": 40}
    ),
}
FOLDERS_ONLY = {
    "class token": MODELS["llava"].but(_FULL, processor=_FULL),
    "first patch dropped": MODELS["tinyllava"].but(_DEFAULT, processor=_DEFAULT),
    "no thumbnail": MODELS["lfm2"].but(images={"use_thumbnail": False, "min_tiles": 1}),
    "one tile": MODELS["smolvlm"].but(images={"do_image_splitting": False}),
}


@pytest.mark.parametrize("name", VARIANTS | FOLDERS_ONLY)
def test_other_settings(tmp_path, write_gguf, byte_level_metadata, check, name):
    check(folder := folder_of(tmp_path, model := (VARIANTS | FOLDERS_ONLY)[name]))
    if name in VARIANTS:
        text = text_gguf(write_gguf, byte_level_metadata, model)
        check(folder, text, mmproj=mmproj(write_gguf, model))


@pytest.mark.parametrize("name", ["smolvlm", "lfm2", "llava", "llava 1.6", "cropped"])
def test_images_of_many_shapes(tmp_path, check, name):
    sizes = itertools.product((16, 17, 33, 40, 48, 97), repeat=2)
    files = [saved(picture(0, *size)) for size in [*sizes, (1, 1), (200, 200), (7, 40), (44, 6)]]
    check(folder_of(tmp_path, (MODELS | VARIANTS)[name]), items=files)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_as_transformers_saves_it_today(tmp_path, transformers, name, original):
    transformers("save_again", folder_of(tmp_path / "a", MODELS[name]), tmp_path / "b", original)
    assert not (tmp_path / "b" / "preprocessor_config.json").exists()
    assert distance(summary(seen(tmp_path / "b")[2]), vits.recorded(name)) < TOLERANCE


@pytest.fixture
def run_script(llama_cpp_source):
    def run(script, *arguments):
        paths = [str(llama_cpp_source / "gguf-py"), os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, *script, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert result.returncode == 0, result.stderr[-2000:]

    return run


@pytest.fixture
def convert(llama_cpp_source, run_script, tmp_path):
    """Makes a folder's mmproj with llama.cpp's converter."""

    def run(folder):
        options = "--mmproj", "--outtype", "f32", "--outfile", (path := tmp_path / "mmproj.gguf")
        run_script([llama_cpp_source / "convert_hf_to_gguf.py"], folder, *options)
        return path

    return run


CONVERTED = {
    "gemma3": MODELS["gemma3"].but({"architectures": ["Gemma3ForConditionalGeneration"]}),
    "smolvlm": MODELS["smolvlm"].but(
        {"architectures": ["Idefics3ForConditionalGeneration"]}, {"layer_norm_eps": 1e-6}
    ),
    # The converter assumes this patch, and does not store the bounds on an image's tokens.
    "lfm2": MODELS["lfm2"].but(
        {"architectures": ["Lfm2VlForConditionalGeneration"]},
        {"patch_size": 16, "layer_norm_eps": 1e-6},
        {"encoder_patch_size": 16, "tile_size": 64}
        | {"min_image_tokens": None, "max_image_tokens": None},
    ),
}


def in_f16(*endings):
    """The converters round some tensors whatever they are asked, so the folder has them rounded."""
    return lambda tensors: {
        name: x.astype("f2").astype("f4") if name.endswith(endings) else x
        for name, x in tensors.items()
    }


@pytest.mark.parametrize("name", CONVERTED)
def test_an_mmproj_from_llama_cpp_s_converter(
    tmp_path, write_gguf, byte_level_metadata, convert, check, name
):
    model, rounded = CONVERTED[name], in_f16("projection_weight", "patch_embedding.weight")
    folder = folder_of(tmp_path / name, model, rounded)
    items = [*vits.parts(), saved(picture(3, 900, 650))]
    check(folder, text_gguf(write_gguf, byte_level_metadata, model), items, mmproj=convert(folder))


# It reads a `vision_model` that transformers 5 has dissolved, so this puts one back.
_LEGACY_RUNNER = """
import runpy, sys, torch, transformers

for kind in transformers.CLIPVisionModel, transformers.SiglipVisionModel:
    def load(path, load=kind.from_pretrained):
        tower = load(path)
        wrapped = torch.nn.ModuleDict({"vision_model": tower})
        return tower if hasattr(tower, "vision_model") else wrapped
    kind.from_pretrained = load
projector = sys.argv[sys.argv.index("--llava-projector") + 1]
from safetensors.torch import load_file
torch.save(load_file(projector + ".safetensors"), projector)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize("name", ["llava", "several layers", "tinyllava"])
def test_an_mmproj_from_llama_cpp_s_llava_converter(
    tmp_path, write_gguf, byte_level_metadata, llama_cpp_source, run_script, check, name
):
    model = (MODELS | VARIANTS)[name]
    rounded = in_f16("patch_embedding.weight", "linear_1.weight", "linear_2.weight")
    folder = folder_of(tmp_path / "whole", model, rounded)
    tensors, vision = rounded(vits.tower_tensors(model.config)), model.config["vision_config"]
    clip = "clip" in vision["model_type"]
    config = vision | {"projection_dim": 8, "layer_norm_eps": 1e-5 if clip else 1e-6}
    config["hidden_act"] = "quick_gelu" if clip else "gelu_pytorch_tanh"
    config |= {k: x for k, x in model.config.items() if k.endswith(("pinpoints", "feature_layer"))}
    config |= {} if clip else {"image_aspect_ratio": "square"}
    tower = {k.removeprefix("vision_tower."): x for k, x in tensors.items() if "vision_" in k}
    vits.write_folder(tmp_path / "tower", config, tower)
    vits.write_folder(
        tmp_path / "rest", {}, {k: x for k, x in tensors.items() if "vision_" not in k}
    )

    script = llama_cpp_source / "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py"
    options = ["-m", tmp_path / "tower", "--llava-projector", tmp_path / "rest" / "model"]
    options += "--use-f32", "--clip-model-is-vision", "--image-mean"
    options += *map(str, model.images["image_mean"]), "--image-std"
    options += *map(str, model.images["image_std"]), *["--clip-model-is-siglip"] * (not clip)
    run_script(["-c", _LEGACY_RUNNER, script], *options)
    text = text_gguf(write_gguf, byte_level_metadata, model)
    check(folder, text, mmproj=tmp_path / "tower" / "mmproj-model-f32.gguf")


def sign(word):
    image = PIL.Image.new("RGB", (400, 100), "white")
    PIL.ImageDraw.Draw(image).text((200, 50), word, "black", anchor="mm", font_size=64)
    return saved(image)


def test_smolvlm_agrees_with_transformers(published, oracle, record_property):
    """Two tiles and a thumbnail, where its own settings would make four tiles and one."""
    folder, items = published(SMOLVLM), [sign("HARBOR"), "What word is written here?"]
    ids, ends, logits = seen(folder, items, image_max_tokens=5 * 64)
    expected_ids, expected = oracle(
        folder, items, ends, "float32", {"size": {"longest_edge": 1024}}
    )
    assert np.maximum(ids, -1).tolist() == expected_ids
    assert expected_ids.count(-1) == 3 * 64
    record_property("furthest", float(abs(logits - expected).max()))
    assert distance(logits, expected) < 1e-3
    assert np.array_equal(logits.argmax(axis=1), expected.argmax(axis=1))


@pytest.mark.parametrize(("form", "word"), [("folder", "HARBOR"), ("mmproj", "PLANET")])
def test_smolvlm_reads_a_word(published, request, form, word):
    folder = published(SMOLVLM)
    tower = request.getfixturevalue("convert")(folder) if form == "mmproj" else True
    with Model.load(folder, "cpu", threads=1, mmproj=tower, image_max_tokens=64) as model:
        question = "What word is written here?"
        reply = "".join(model.generate(question, images=[sign(word)], max_tokens=16, temperature=0))
    assert word in reply.upper()
