import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from opdock import InputError
from opdock_llm.files import open_model, read_folder

X = np.random.default_rng(0).standard_normal((4, 6), np.float32)
TENSORS = {"f32": X, "f16": X.astype(np.float16), "bf16": X.astype(ml_dtypes.bfloat16)}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def single(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    unusable = {"mask": X > 0}
    save_file(TENSORS | unusable, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path


@pytest.fixture
def sharded(single):
    (single / "model.safetensors").unlink()
    homes = {name: f"model-{name}.safetensors" for name in TENSORS}
    for name, shard in homes.items():
        save_file({name: TENSORS[name]}, single / shard)
    (single / INDEX).write_text(json.dumps({"weight_map": homes}))
    return single


def test_every_tensor_has_one_to_four_axes(single):
    tensors = {"scalar": np.array(2, np.float32), "video": X.reshape(1, 1, 2, 2, 6)}
    save_file(tensors, single / "model.safetensors")
    weights = read_folder(single).weights
    assert (weights["scalar"].shape, weights["video"].shape) == ((1,), (1, 1, 2, 12))
    assert weights["video"].read().tobytes() == X.tobytes()


@pytest.mark.parametrize("form", ["single", "sharded"])
def test_reads_the_float_tensors_by_rows(request, form):
    folder = open_model(request.getfixturevalue(form))
    assert folder.config == {"model_type": "llama"}
    assert folder.weights.keys() == TENSORS.keys()
    for name, weight in folder.weights.items():
        assert (weight.dtype.name, weight.shape) == (name, X.shape)
        np.testing.assert_array_equal(weight.dtype.decode(weight.read(1, 3)), TENSORS[name][1:3])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_as_editors_save_it(sharded, encoding, mark, newline):
    texts = {"config.json": '{\n"name": "é"\n}\n', "chat_template.jinja": "{{ 'é' }}\n中\n"}
    for name, text in (texts | {INDEX: (sharded / INDEX).read_text()}).items():
        (sharded / name).write_text(mark + text, encoding, newline=newline)
    folder = read_folder(sharded)
    assert (folder.config, folder.weights.keys()) == ({"name": "é"}, TENSORS.keys())
    assert folder.read_text("chat_template.jinja") == texts["chat_template.jinja"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_web_page_is_no_template(single, encoding):
    (single / "chat_template.jinja").write_text("\n<!DOCTYPE html>", encoding)
    with pytest.raises(InputError, match="this is a web page"):
        read_folder(single).read_text("chat_template.jinja")


def test_no_weight_is_left_out_for_its_type(single):
    save_file({"lm_head.bias": X[0].astype(np.float64)}, single / "model.safetensors")
    assert read_folder(single).weights["lm_head.bias"].read().tobytes() == X[0].tobytes()
    save_file({"lm_head.weight": X.astype(np.int8)}, single / "model.safetensors")
    with pytest.raises(InputError, match=r"'lm_head\.weight' has the type I8"):
        read_folder(single)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"a": 1,}', r"config\.json: this is not valid JSON.*line 1"),
        ("config.json", b"", "not valid JSON"),
        ("config.json", b"[1]", "must be a JSON object"),
        ("config.json", b'{"a": "\xe9"}', "not Unicode text; save it as UTF-8, UTF-16 or"),
        ("config.json", b'{"quantization_config": {"bits": 4}}', "weights are quantized"),
        ("config.json", None, r"config\.json is missing"),
        ("model.safetensors", b"", "is empty"),
        ("model.safetensors", b"\xff" * 99, "damaged"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("model.safetensors", None, r"there is no model\.safetensors"),
    ],
)
def test_a_bad_or_missing_file(single, name, content, message):
    (single / name).unlink()
    if content is not None:
        (single / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_folder(single)


def test_truncated_weights(single):
    path = single / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"model\.safetensors: the file is cut short"):
        read_folder(single)


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        ({"f32": "model-9.safetensors"}, r"model-9\.safetensors: this shard is missing"),
        ({"f32": "model-f16.safetensors"}, "lacks 'f32'"),
        ({"f32": "../model.safetensors"}, "files of this folder"),
        ({"f32": ".."}, "files of this folder"),
        (None, "weight_map"),
    ],
)
def test_an_index_that_does_not_match(sharded, homes, message):
    (sharded / INDEX).write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(InputError, match=message):
        read_folder(sharded)


@pytest.mark.parametrize(
    ("name", "advice"), [("pytorch_model.bin", "convert them"), ("q4.gguf", r"name it: .*q4\.gguf")]
)
def test_weights_in_another_form(single, name, advice):
    (single / "model.safetensors").rename(single / name)
    with pytest.raises(InputError, match=advice):
        read_folder(single)
    assert read_folder(single, weights=False).config == {"model_type": "llama"}
