"""A NaN or an infinity in a weight is an error that names the tensor."""

import re

import gguf
import numpy as np
import pytest

from opdock import DType, InputError, dtypes
from opdock_llm import Drafting, Model
from opdock_llm.files import read_gguf
from opdock_llm.files.finite import is_finite
from opdock_testing.cases import FAMILIES, folder_of, gguf_of
from opdock_testing.folders import one_by_one

from .seeing import models

pytestmark = pytest.mark.usefixtures("needs_cpu")

Kind = gguf.GGMLQuantizationType
UP = "blk.0.ffn_up.weight"
every_fault = pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])


def spoiled(name, value):
    """An edit that puts `value` in the last element of a tensor."""

    def edit(tensors):
        tensor = np.array(tensors[name], order="C")
        tensor.reshape(-1)[-1] = value
        return tensors | {name: tensor}

    return edit


def assert_refused(name, path, **options):
    with pytest.raises(InputError, match=re.escape(f"tensor {name!r}")):
        Model.load(path, "cpu", threads=1, **options).close()


@every_fault
@pytest.mark.parametrize("quant", [None, "q4_0"])
@pytest.mark.parametrize("name", ["blk.0.ffn_gate_inp.weight", "blk.1.ffn_down_exps.weight"])
def test_in_a_mixture(write_gguf, name, quant, value):
    path = gguf_of(write_gguf, FAMILIES["qwen3moe"], edit=spoiled(name, value))
    assert_refused(name, path, quant=quant)


def test_in_one_expert_of_a_folder(tmp_path):
    name = "model.layers.0.mlp.experts.2.up_proj.weight"
    edit = spoiled(name, np.nan)
    assert_refused(
        name, folder_of(tmp_path, FAMILIES["qwen3moe"], edit=lambda x: edit(one_by_one(x)))
    )


def test_in_a_drafter(write_gguf):
    config = FAMILIES["llama"]
    drafting = Drafting(model=gguf_of(write_gguf, config, edit=spoiled(UP, np.nan)))
    assert_refused(UP, gguf_of(write_gguf, config), drafting=drafting)


@pytest.mark.parametrize(("quant", "value"), [("f16", 7e4), ("q8_0", 1e7), ("q4_0", -1e6)])
def test_a_number_too_large_for_the_type_that_is_asked_for(write_gguf, quant, value):
    path = gguf_of(write_gguf, FAMILIES["llama"], edit=spoiled(UP, value))
    assert_refused(UP, path, quant=quant)
    Model.load(path, "cpu", threads=1, quant="bf16").close()


def test_a_logarithm_may_be_that_of_zero_but_may_not_overflow(tmp_path):
    name, config = "model.layers.0.linear_attn.A_log", FAMILIES["qwen35"]
    with Model.load(folder_of(tmp_path, config, edit=spoiled(name, -np.inf)), "cpu") as model:
        assert np.isfinite(model.logits([1, 2])).all()
    for value in 100, np.nan:
        assert_refused(name, folder_of(tmp_path, config, edit=spoiled(name, value)))


@pytest.mark.parametrize(
    ("name", "value", "usable"),
    [
        ("v.blk.0.attn_q.weight", np.nan, False),
        ("v.blk.0.attn_q.input_max", np.nan, False),
        ("v.blk.0.attn_q.input_max", -np.inf, False),
        ("v.blk.0.attn_q.input_max", np.inf, True),
        ("v.blk.0.attn_q.output_min", -np.inf, True),
    ],
)
def test_in_a_tower_whose_clamps_may_be_open(write_gguf, byte_level_metadata, name, value, usable):
    config = models.CONFIGS["gemma4"]
    text = models.text_gguf(write_gguf, byte_level_metadata, config)
    options = {"mmproj": models.mmproj(write_gguf, config, edit=spoiled(name, value))}
    if usable:
        Model.load(text, "cpu", image_max_tokens=4, **options).close()
    else:
        assert_refused(name, text, image_max_tokens=4, **options)


@pytest.mark.parametrize("order", gguf.GGUFEndian)
@pytest.mark.parametrize(("stored", "value"), [("f2", -np.inf), ("f4", np.nan), ("f8", 1e39)])
def test_far_into_a_large_tensor(write_gguf, stored, value, order):
    tensor = np.random.default_rng(0).standard_normal((1000, 1111)).astype(stored)
    tensor[-1, -1] = value
    weight = read_gguf(write_gguf(tensors={"t": tensor}, endianess=order)).weights["t"]
    values = weight.dtype.decode(weight.read(1, 999))
    np.testing.assert_array_equal(values, tensor[1:999].astype(values.dtype))
    with pytest.raises(InputError, match=r"model\.gguf: tensor 't' has a NaN or an infinity"):
        weight.read()


@pytest.mark.parametrize("dtype", [x for x in dtypes.ALL if x is not dtypes.i32], ids=str)
def test_a_block_is_refused_just_when_it_decodes_to_no_number(write_gguf, dtype):
    blocks = np.random.default_rng(0).integers(0, 256, (2000, dtype.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(dtype.decode(blocks)).all(axis=1)
    if dtype.name == "mxfp4":  # Under these exponents only a block of small values is finite.
        finite &= blocks[:, 0] < 253
    assert [is_finite(dtype, block) for block in blocks] == finite.tolist()

    kind = Kind[dtype.name.upper()]
    tensors = {"good": (blocks[finite], kind), "all": (blocks, kind)}
    weights = read_gguf(write_gguf(tensors=tensors)).weights
    np.testing.assert_array_equal(weights["good"].read(), blocks[finite])
    if dtype.name != "nvfp4":  # Each of its scales is a number.
        with pytest.raises(InputError, match="tensor 'all' has a NaN or an infinity"):
            weights["all"].read()


def test_a_new_type_needs_only_its_row_in_the_table():
    dtype = DType("new", 8, 6, f16_scales=(4,))
    assert is_finite(dtype, np.float16([np.nan, np.nan, 1]).view(np.uint8))
    assert not is_finite(dtype, np.float16([1, 1, np.inf]).view(np.uint8))


@every_fault
@pytest.mark.parametrize(
    "key", ["rope.freq_base", "attention.layer_norm_rms_epsilon", "final_logit_softcapping"]
)
def test_in_a_setting(write_gguf, key, value):
    with pytest.raises(InputError, match=f"{key} must be a positive number"):
        Model.load(gguf_of(write_gguf, FAMILIES["gemma3"], {key: value}), "cpu")
