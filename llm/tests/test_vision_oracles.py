"""Images against transformers and llama.cpp, on random models.

With OPDOCK_RECORD=1 these tests rewrite the recorded logits that the other tests compare against.
"""

import json
import os
import re
import subprocess

import numpy as np
import pytest

from opdock_llm import Model
from opdock_testing.cases import summary
from opdock_testing.running import TOLERANCE, distance

from .seeing import models
from .seeing.models import CONFIGS, folder_of, picture, saved, seeing_model, sizes
from .seeing.prompts import RECORD, around, logits_of, mixed, recorded, turned

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.fixture
def oracle(transformers, tmp_path_factory):
    def path_of(data):
        (path := tmp_path_factory.mktemp("image") / "image").write_bytes(data)
        return path

    def logits(folder, prompt):
        items = [path_of(item) if isinstance(item, bytes) else item for item in prompt]
        return np.array(transformers("seen_logits", folder, items))

    return logits


@pytest.fixture
def check(record_property):
    def compare(logits, expected):
        record_property("furthest", furthest := float(abs(logits - expected).max()))
        assert furthest < 1e-3
        assert distance(logits, expected) < TOLERANCE

    return compare


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.slow
def test_a_model_and_its_record(tmp_path, write_gguf, byte_level_metadata, oracle, check, name):
    expected = oracle(folder_of(tmp_path, CONFIGS[name]), prompt := mixed(name))
    if os.environ.get("OPDOCK_RECORD"):
        record = json.loads(RECORD.read_text())
        record[name] = [float(f"{each:.7g}") for each in summary(expected)]
        RECORD.write_text("{\n" + ",\n".join(f' "{k}": {x}' for k, x in record.items()) + "\n}\n")
    assert distance(recorded(name), summary(expected)) < TOLERANCE / 10
    check(logits_of(tmp_path, prompt), expected)
    text, mmproj = seeing_model(write_gguf, byte_level_metadata, name)
    check(logits_of(text, prompt, mmproj=mmproj, **sizes(name)), expected)


@pytest.mark.parametrize("name", ["gemma4", "qwen35"])
def test_files_of_each_kind_and_shape(tmp_path, oracle, check, name):
    palette = picture(5).quantize(16)
    prompt = around(
        turned(picture(4, 300, 170), 8, "JPEG"),
        saved(picture(6).convert("CMYK"), "JPEG"),
        turned(picture(7, 33, 80), 3, "WEBP"),
        saved(palette, transparency=3),
        saved(picture(8, 1, 1)),
        saved(picture(9, 500, 4)),
        saved(picture(10, 3, 190)),
    )
    check(logits_of(folder_of(tmp_path, CONFIGS[name]), prompt), oracle(tmp_path, prompt))


@pytest.mark.parametrize(
    ("name", "text", "vision"),
    [
        ("gemma4moe", {"sliding_window": 4096}, {"num_key_value_heads": 1, "head_dim": 24}),
        ("gemma4", {"use_bidirectional_attention": "vision", "pad_token_id": 7}, {}),
        ("gemma4", {}, {"rope_parameters": {"rope_theta": 30.0}, "pooling_kernel_size": 2}),
        ("gemma4unified", {"use_bidirectional_attention": None}, {}),
        ("qwen35", {"head_dim": 256, "rope_parameters": {"rope_theta": 20.0}}, {"patch_size": 16}),
    ],
)
def test_other_settings(tmp_path, oracle, check, name, text, vision):
    changes = {"text_config": text, "vision_config": vision}
    config = CONFIGS[name] | {key: CONFIGS[name][key] | each for key, each in changes.items()}
    folder, prompt = folder_of(tmp_path, config), mixed(name)
    check(logits_of(folder, prompt), oracle(folder, prompt))


def one_input_range(tensors):
    """llama.cpp clips an input in place, so the layers that share one must clip it alike."""
    bounds = (name for name in tensors if name.endswith(("input_min", "input_max")))
    return tensors | {x: tensors[f"v.blk.0.attn_q.{x.rpartition('.')[2]}"] for x in bounds}


@pytest.mark.parametrize("name", ["gemma4", "gemma4moe", "qwen35", "qwen35moe"])
def test_llama_cpp_makes_the_same_embeddings(
    tmp_path, write_gguf, byte_level_metadata, llama_cpp_tool, name
):
    tool = llama_cpp_tool("llama-mtmd-cli")
    text = models.text_gguf(write_gguf, byte_level_metadata, CONFIGS[name])
    # Without this key, some builds give Gemma's tower another GELU than transformers does.
    mmproj = models.mmproj(write_gguf, CONFIGS[name], {"clip.use_gelu": True}, one_input_range)
    # The two filter differently, so neither may resize the image, or Qwen's position embeddings.
    size, tokens = ((24, 24), 9) if "qwen" in name else ((120, 72), 60)
    (image := tmp_path / "image.png").write_bytes(saved(picture(0, *size)))
    flags = f"--image-min-tokens {tokens} --image-max-tokens {tokens} -n 4 -t 1 -c 512 -fa off"
    command = [tool, "-m", text, "--mmproj", mmproj, "--image", image, "-p", "hi", "--jinja", "-v"]
    result = subprocess.run(
        [*command, *flags.split()],
        env=os.environ | {"MTMD_DEBUG_EMBEDDINGS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stderr[-900:]
    ends = re.findall(r"Token 0 \(\w+ 16 values\):(.*)", result.stderr)[-2:]
    theirs = np.array(re.findall(r"-?\d+\.\d{6}\b", " ".join(ends)), float)
    stats = re.findall(r"std=(\S+), min=(\S+), max=(\S+),", result.stderr)[-1]

    with Model.load(text, "cpu", mmproj=mmproj, kv_type="f32", image_max_tokens=tokens) as model:
        model.logits([model.image(image)])
        runner = model.engine._tower
        ours = runner._scheduler.read(runner.plan.tower.embeddings[0])[:tokens]
    # Some builds apply Gemma's last norm after its projection, which scales each row.
    rows = ours, ours / np.sqrt(np.mean(ours**2, axis=1, keepdims=True))
    printed = (np.r_[x[0, :16], x[0, -16:], x.std(), x.min(), x.max()] for x in rows)
    assert min(distance(x, np.r_[theirs, np.array(stats, float)]) for x in printed) < 1e-3
