"""Folders whose weights are in FP8."""

import json

import numpy as np
import pytest

from opdock import InputError, dtypes
from opdock_llm.files import fp8, open_model
from opdock_testing.cases import FAMILIES, folder_of
from opdock_testing.folders import one_by_one, random_tensors
from opdock_testing.running import TOLERANCE, distance, whole

BLOCKS = {"quant_method": "fp8", "weight_block_size": [24, 40]}
"""These blocks divide no matrix of the tiny models evenly."""
GROUPS = {"format": "float-quantized", "quant_method": "compressed-tensors"}
SCHEMES = {
    "Qwen's blocks": (BLOCKS, "_scale_inv", (24, 40)),
    "Mistral's scalars": ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", None),
    "ModelOpt's scalars": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", None),
    "ModelOpt's first, which config.json does not name": (None, "_scale", None),
    "compressed-tensors' rows": (GROUPS, "_scale", (1, 999)),
    "compressed-tensors' blocks": (
        GROUPS | {"config_groups": {"0": {"weights": {"block_structure": [40, 24]}}}},
        "_scale",
        (40, 24),
    ),
}
DOWN = "model.layers.0.mlp.down_proj.weight"


def value_of(code):
    sign, exponent, mantissa = (-1) ** (code >> 7), code >> 3 & 15, (code & 7) / 8
    return sign * (2.0 ** (exponent - 7) * (1 + mantissa) if exponent else 2.0**-6 * mantissa)


def in_fp8(tensors, ending, block):
    """Random projections as codes and scales, and the same values rounded to BF16."""
    rng, stored, plain = np.random.RandomState(0), dict(tensors), dict(tensors)
    values = np.array([value_of(code) for code in range(256)], np.float32)
    for name in (name for name in tensors if name.endswith(("_proj.weight", "_proj"))):
        *stack, height, width = shape = tensors[name].shape
        codes = (rng.randint(127, size=shape) | rng.randint(2, size=shape) << 7).astype(np.uint8)
        grid = (*stack, -(-height // block[0]), -(-width // block[1])) if block else ()
        spread = scales = np.array(rng.uniform(5e-4, 2e-3, grid), np.float32)
        if block:
            spread = scales.repeat(block[0], -2).repeat(block[1], -1)[..., :height, :width]
        stored |= {name: codes, name + ending: scales}
        stored[name.removesuffix(".weight") + ".input_scale"] = np.ones((), np.float32)
        plain[name] = dtypes.bf16.decode(dtypes.bf16.encode(values[codes] * spread)).reshape(shape)
    return stored, plain


def write(path, family, scheme, tensors):
    """NumPy has no FP8, so the codes are saved as U8, and the header is then corrected."""
    folder_of(path, FAMILIES[family], {"quantization_config": scheme}, lambda _: tensors)
    data = (path / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end])).replace('"U8"', '"F8_E4M3"').encode()
    (path / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + data[end:]
    )
    return path


@pytest.mark.usefixtures("needs_cpu")
@pytest.mark.parametrize(
    ("family", "layout", "scheme"),
    [
        *(("mistral3", dict, scheme) for scheme in SCHEMES),
        ("qwen3moe", dict, "Qwen's blocks"),
        ("qwen3moe", one_by_one, "Qwen's blocks"),
    ],
)
def test_the_logits_are_those_of_the_scaled_values(tmp_path, monkeypatch, family, layout, scheme):
    monkeypatch.setattr(fp8, "_VALUES_AT_ONCE", 1000)
    settings, *form = SCHEMES[scheme]
    stored, plain = in_fp8(layout(random_tensors(FAMILIES[family])), *form)
    expected = whole(folder_of(tmp_path / "plain", FAMILIES[family], edit=lambda _: plain))
    assert distance(whole(write(tmp_path, family, settings, stored)), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        ("", lambda x: np.full_like(x, 0xFF), "down_proj.weight' has a NaN"),
        ("_scale_inv", lambda x: None, "down_proj.weight' has the type F8_E4M3, but no scales"),
        ("_scale_inv", lambda x: x[:2], r"\[2, 3\], which does not scale \[64, 96\]"),
        ("_scale_inv", lambda x: np.full_like(x, 3e38), "scale_inv' makes an infinity"),
    ],
)
def test_damage_is_named(tmp_path, ending, damage, message):
    stored, _ = in_fp8(random_tensors(FAMILIES["llama"]), "_scale_inv", (24, 40))
    stored[DOWN + ending] = damage(stored[DOWN + ending])
    path = write(tmp_path, "llama", BLOCKS, {k: x for k, x in stored.items() if x is not None})
    with pytest.raises(InputError, match=message):
        open_model(path).weights[DOWN].read()
