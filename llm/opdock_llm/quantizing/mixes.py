"""The type that llama-quantize gives each tensor, for a file type such as Q4_K_M."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opdock import DType, InputError, Weight, dtypes
from opdock_llm.files.encoders import fitting

FILE_TYPES = {
    "F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2, "Q4_1": 3, "Q5_0": 8, "Q5_1": 9,
    "Q2_K": 10, "Q2_K_S": 21, "Q3_K_S": 11, "Q3_K_M": 12, "Q3_K_L": 13,
    "Q4_K_S": 14, "Q4_K_M": 15, "Q5_K_S": 16, "Q5_K_M": 17, "Q6_K": 18,
    "IQ4_NL": 25, "IQ4_XS": 30,
}  # fmt: skip
"""The number of each in `general.file_type`."""

_KEPT = re.compile(
    r"_norm\.|ffn_gate_inp\.|altup|laurel|per_layer_model_proj|position_embd|token_types"
    r"|ssm_conv1d|shortconv\.conv\.|conv_dw|time_mix_(first|[wvag]\d|decay_w|lerp)|attn_rel_b"
    r"|\.rel_pos|\.patch_embd|\.patch_merger"
)
"""Matrices that are small and sensitive, or that llama.cpp can use only as floats."""
_VALUES = re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight")
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_IQ4 = ("IQ4_NL", "IQ4_XS")
_EXPERTS_OF_MIXTRAL = 8
"""A model with so many has so little attention that more bits there cost nothing."""
_LAYERS_OF_70B = 80


def file_type_named(text: str) -> str | None:
    """The file type with this name in any case, or with this number. Q4_K is Q4_K_M."""
    names = text.upper(), f"{text.upper()}_M"
    return next((x for x, number in FILE_TYPES.items() if x in names or text == str(number)), None)


class Layout(NamedTuple):
    """What the choice of types depends on, in a model's settings."""

    layers: int
    experts: int
    heads_per_key: int
    is_70b: bool


def layout_of(metadata: Mapping[str, Any]) -> Layout:
    architecture = metadata.get("general.architecture")

    def count(key: str, default: int = 0) -> int:
        value = metadata.get(f"{architecture}.{key}", default)
        value = value[0] if isinstance(value, list) and value else value
        return value if isinstance(value, int) else default

    heads, layers = count("attention.head_count"), count("block_count")
    keys = count("attention.head_count_kv", heads)
    large = architecture == "qwen2" or (architecture == "llama" and keys != heads)
    is_70b = large and layers == _LAYERS_OF_70B
    return Layout(layers, count("expert_count"), keys and heads // keys, is_70b)


@dataclass(frozen=True, kw_only=True)
class Mix:
    """A file type, and the user's exceptions to it."""

    file_type: str
    pure: bool = False
    leave_output: bool = False
    output: DType | None = None
    embedding: DType | None = None
    by_pattern: Sequence[tuple[re.Pattern[str], DType]] = ()

    @property
    def usual(self) -> DType:
        return dtypes.named(re.sub(r"_K_[SML]$", "_K", self.file_type))

    def types(self, tensors: Sequence[Weight], layout: Layout) -> dict[str, DType]:
        """The type of each tensor that may be quantized. `tensors` are in the order of layers."""
        names = [x.name for x in tensors]
        head = ("output.weight",) if "output.weight" in names else _EMBEDDINGS
        values = [name for name in names if _VALUES.search(name)]
        downs = [name for name in names if "ffn_down" in name and name.endswith("weight")]

        def mixed(name: str, row: int) -> str | None:
            if name in head:
                return (
                    "q6_k" if row % self.usual.block == 0 and self.file_type != "Q8_0" else "q8_0"
                )
            if name in values:
                return self._for_values(values.index(name), len(values), layout)
            if name in downs:
                block = layout.experts > 1 and _BLOCK.match(name)
                return self._for_down(int(block[1]) if block else downs.index(name), layout.layers)
            if "attn_k.weight" in name and layout.experts == _EXPERTS_OF_MIXTRAL:
                return "q8_0"
            return self._for_attention_output(layout) if "attn_output.weight" in name else None

        def chosen(tensor: Weight) -> DType:
            name, row = tensor.name, tensor.shape[-1]
            asked = self.embedding if name in _EMBEDDINGS else None
            asked = asked or (self.output if name in head else None)
            asked = asked or next((x for each, x in self.by_pattern if each.search(name)), None)
            if asked is None and self.usual.block > 1 and not self.pure:
                asked = dtypes.named(mixed(name, row) or self.usual.name)
            return fitting(asked or self.usual, row)

        matrices = [x for x in tensors if self._may_quantize(x)]
        for pattern, _ in self.by_pattern:
            if not any(pattern.search(x.name) for x in matrices):
                raise InputError(f"--tensor-type: {pattern.pattern!r} matches no matrix")
        return {x.name: chosen(x) for x in matrices}

    def _may_quantize(self, tensor: Weight) -> bool:
        name, is_matrix = tensor.name, any(extent > 1 for extent in tensor.shape[:-1])
        kept = _KEPT.search(name) or (self.leave_output and name == "output.weight")
        return is_matrix and name.endswith("weight") and not kept and tensor.dtype is not dtypes.i32

    def _for_values(self, at: int, count: int, layout: Layout) -> str:
        if layout.experts == _EXPERTS_OF_MIXTRAL:
            return "q8_0"
        shared = layout.heads_per_key >= 4
        name = {
            "Q2_K": "q4_k" if shared else "q3_k",
            "Q2_K_S": shared and "q4_k",
            "Q3_K_M": "q5_k" if at < 2 else "q4_k",
            "Q3_K_L": "q5_k",
            "Q4_K_S": at < 4 and "q5_k",
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), _gets_more_bits(at, count) and "q6_k"),
            **dict.fromkeys(_IQ4, shared and "q5_k"),
        }.get(self.file_type) or self.usual.name
        return "q5_k" if layout.is_70b and name in ("q3_k", "q4_k") else str(name)

    def _for_down(self, at: int, layers: int) -> str | None:
        early, more = at < layers // 8, _gets_more_bits(at, layers)
        return {
            "Q2_K": "q3_k",
            "Q2_K_S": "q4_k" if early else None,
            "Q3_K_M": "q5_k" if at < layers // 16 else "q4_k",
            "Q3_K_L": "q5_k",
            **dict.fromkeys(("Q4_K_S", *_IQ4), "q5_k" if early else None),
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "q6_k" if more else None),
        }.get(self.file_type)

    def _for_attention_output(self, layout: Layout) -> str | None:
        if layout.experts == _EXPERTS_OF_MIXTRAL:
            raised = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", *_IQ4)
            return "q5_k" if self.file_type in raised else None
        return {"Q2_K": "q3_k", "Q3_K_M": "q4_k", "Q3_K_L": "q5_k"}.get(self.file_type)


def in_layer_order(tensors: Sequence[Weight]) -> list[Weight]:
    def key(tensor: Weight) -> tuple[int, str]:
        return int(block[1]) if (block := _BLOCK.match(tensor.name)) else -1, tensor.name

    return sorted(tensors, key=key)


def _gets_more_bits(at: int, count: int) -> bool:
    """The first and the last eighth of the layers do, and every third between them."""
    return at < count // 8 or at >= 7 * count // 8 or (at - count // 8) % 3 == 2
