"""Matches adapters' tensors to a model's matrices, whichever form either file has."""

import math
import os
import re
from collections import abc, defaultdict
from dataclasses import replace
from typing import NoReturn, TypeAlias

import numpy as np

from opdock import InputError, Weight, dtypes
from opdock.backend import Array
from opdock_llm.files.adapter import AdapterFile, Factors, open_adapter
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.batch import Batch, BatchShape
from opdock_llm.modeling.cache_layout import PAGE_SIZE, CacheLayout
from opdock_llm.modeling.hugging_face import gguf_name
from opdock_llm.modeling.lora import AdaptedGraph, Adapters, Update, checked_scale
from opdock_llm.modeling.model_file import ModelFile

_Path: TypeAlias = str | os.PathLike[str]
Lora: TypeAlias = _Path | abc.Mapping[_Path, float] | abc.Sequence[_Path | tuple[_Path, float]]
"""Adapters to load: paths or hub names, each with the scale 1 unless it is given another."""

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_IN_LAYER = re.compile(r"blk\.(\d+)\.(\w+)\.weight")
_VISION = re.compile(r"\b(visual|vision_\w+|embed_vision|multi_modal_projector|connector)\.")
_AUDIO = re.compile(r"\b(audio_tower|embed_audio)\.")
_PERMUTED = ("llama", "mistral3")
"""The GGUF architectures whose q and k the converter reorders for RoPE's adjacent pairs."""
_CONVERTED_AS = dict.fromkeys(("mistral", "ministral", "mixtral"), "llama")
_CONVERTED_AS["ministral3"] = "mistral3"
_CONVERTED_AS |= dict.fromkeys(("roberta", "xlm-roberta", "camembert", "distilbert"), "bert")
_COMPARED_AT_ONCE = 1 << 20


def open_adapters(
    lora: Lora | None,
    file: ModelFile,
    architecture: Architecture,
    *,
    sees: bool,
    scores_by_head: bool,
) -> Adapters:
    """The adapters of a model. Each of their tensors is applied, or known to change nothing.

    The model `sees` if its vision tower is loaded.
    """
    listed = _listed(lora)
    matchers = [_Matcher(open_adapter(path), file, architecture) for path, _ in listed]
    matmuls, lookups = (defaultdict[str, list[Update]](list) for _ in range(2))
    sources: dict[Update, tuple[_Matcher, Factors]] = {}
    for id, matcher in enumerate(matchers):
        for name, base, update, factors in matcher.updates(id, sees=sees):
            if name == _HEAD and scores_by_head:
                matcher.fail(f"tensor {factors.b.name} is for a reranker's head; merge the adapter")
            (lookups if name == _EMBEDDING else matmuls)[base.name].append(update)
            sources[update] = matcher, factors
    paths, scales = (os.fspath(path) for path, _ in listed), (scale for _, scale in listed)
    adapters = Adapters(tuple(paths), tuple(scales), dict(matmuls), dict(lookups))
    applied = _applied(adapters, architecture) if adapters else set()
    for update, (matcher, factors) in sources.items():
        if update not in applied and not _is_zero(factors):
            matcher.fail(f"tensor {factors.b.name} is for a matrix that opdock cannot adapt")
    return adapters


def _listed(lora: Lora | None) -> list[tuple[_Path, float]]:
    given: object = [lora] if isinstance(lora, str | os.PathLike) else [] if lora is None else lora
    given = list(given.items()) if isinstance(given, abc.Mapping) else given
    if isinstance(given, list | tuple):
        pairs = [each if isinstance(each, list | tuple) else (each, 1) for each in given]
        if all(len(pair) == 2 and isinstance(pair[0], str | os.PathLike) for pair in pairs):
            return [(path, checked_scale(scale)) for path, scale in pairs]
    raise InputError(f"lora is a path, or a list of paths or of (path, scale), not {lora!r:.60}")


def _applied(adapters: Adapters, architecture: Architecture) -> set[Update]:
    """The updates that a forward pass really makes."""
    state = architecture.caches, architecture.recurrences
    cache = CacheLayout.of(*state, dtypes.f32, PAGE_SIZE, context=architecture.context_length)
    shape = BatchShape(1, 1, 1, (1,) * len(cache.paged), (1,) * len(cache.pools))
    architecture(batch := Batch(shape, cache, architecture.rotaries, adapters=adapters))
    assert isinstance(batch.graph, AdaptedGraph)
    return batch.graph.applied


class _Matcher:
    """One adapter beside its model."""

    def __init__(self, adapter: AdapterFile, file: ModelFile, architecture: Architecture) -> None:
        self._adapter, self._file, self._architecture = adapter, file, architecture
        self._is_gguf = adapter.architecture is not None
        self._gguf_architecture = adapter.architecture or file.architecture
        names = {file.architecture, _CONVERTED_AS.get(file.architecture)}
        if self._gguf_architecture not in names.union(() if file.is_gguf else architecture.names):
            self._misfit(f"it is for {adapter.architecture!s:.40}, not {file.architecture}")

    def fail(self, cause: str) -> NoReturn:
        raise InputError(f"{self._adapter.path}: {cause}")

    def updates(self, id: int, *, sees: bool) -> abc.Iterator[tuple[str, Weight, Update, Factors]]:
        """Each update, with its matrix's GGUF name and weight, and the tensors that it is from."""
        found = False
        for key, factors in self._adapter.factors.items():
            if _VISION.search(key) and sees and not _is_zero(factors):
                self.fail(
                    f"tensor {factors.b.name} is for the vision tower, which opdock cannot adapt; "
                    "for text alone, pass --no-mmproj"
                )
            if _VISION.search(key) or _AUDIO.search(key):
                continue
            name = self._gguf_name(key)
            if re.search(r"experts\.|_exps\.", key) and not _is_zero(factors):
                self.fail(f"tensor {factors.b.name} is for an expert, which opdock cannot adapt")
            places = list(self._places(name, factors.b.shape[0]))
            # Training leaves zeros in a part that it never ran.
            if not places and not _is_zero(factors):
                self._misfit(f"its text model has no matrix for tensor {factors.b.name}")
            for base, first_row, shape in places:
                a, b = self._in_the_models_layout(name, factors, shape)
                a, b = (replace(x, name=f"{base.name}.lora_{n}") for n, x in (("a", a), ("b", b)))
                yield name, base, Update(id, a, b, factors.factor, first_row), factors
                found = True
        if not found:
            self._misfit("the model has none of its matrices")
        for key, weight in self._adapter.copies.items():
            name = self._gguf_name(key)
            own = self._stored(name) if name in (_EMBEDDING, _HEAD, "output.bias") else None
            if not own or own.shape != weight.shape or not _is_copy(weight, own):
                self.fail(
                    f"tensor {weight.name} is no LoRA factor and no copy of the model's embedding "
                    "or head, so it is not supported; merge the adapter into its model"
                )

    def _misfit(self, cause: str) -> NoReturn:
        self.fail(f"this adapter does not fit {self._file.file.path}: {cause}")

    def _gguf_name(self, key: str) -> str:
        return key if self._is_gguf else gguf_name(key, self._file.dialect)

    def _stored(self, name: str) -> Weight | None:
        tied = name == _HEAD and name not in self._file and self._architecture.generates
        return self._file.stored(_EMBEDDING if tied else name)

    def _places(self, name: str, rows: int) -> abc.Iterator[tuple[Weight, int, tuple[int, ...]]]:
        """Each tensor with some of the matrix, the matrix's first row there, and its shape."""
        found = _IN_LAYER.fullmatch(name)
        if found and found[2] in ("ffn_gate", "ffn_up") and (both := self._gate_and_up(found[1])):
            half = both.shape[0] // 2
            if rows == half:
                yield both, half * (found[2] == "ffn_up"), (half, *both.shape[1:])
                return
        if base := self._stored(name):
            yield base, 0, base.shape if len(base.shape) > 1 else (1, *base.shape)
            return
        if not found:
            return
        parts = [self._file.stored(f"blk.{found[1]}.attn_{x}.weight") for x in ("qkv", *"qkv")]
        (fused, *apart), cache = parts, self._architecture.caches.get(int(found[1]))
        if fused and found[2] in ("attn_q", "attn_k", "attn_v"):
            each = cache.heads * cache.key_size if cache else fused.shape[0] // 3
            edges = [0, fused.shape[0] - 2 * each, fused.shape[0] - each, fused.shape[0]]
            at = "qkv".index(found[2][-1])
            yield fused, edges[at], (edges[at + 1] - edges[at], *fused.shape[1:])
        elif found[2] == "attn_qkv" and all(apart):
            start, total = 0, sum(part.shape[0] for part in filter(None, apart))
            for part in filter(None, apart):
                yield part, -start, (total, *part.shape[1:])
                start += part.shape[0]

    def _gate_and_up(self, layer: str) -> Weight | None:
        """The matrix in which Phi-3 has both. Its copies in Llama's layout have them apart."""
        up, down = (self._file.stored(f"blk.{layer}.ffn_{x}.weight") for x in ("up", "down"))
        return up if up and down and up.shape[0] == 2 * down.shape[-1] else None

    def _in_the_models_layout(
        self, name: str, factors: Factors, shape: tuple[int, ...]
    ) -> tuple[Weight, Weight]:
        a, b, _ = factors
        if name == _EMBEDDING:
            a = a if self._is_gguf else _rearranged(a, np.transpose, a.shape[::-1])
            rank, given = a.shape[1], (a.shape[0], b.shape[0])
        else:
            rank, given = a.shape[0], (b.shape[0], a.shape[1])
        if rank != b.shape[1]:
            self.fail(f"tensor {a.name} has rank {rank}, but {b.name} has {b.shape[1]}")
        if given != shape:
            self._misfit(f"tensor {b.name} is for a matrix of {list(given)}, not {list(shape)}")
        if self._is_gguf != self._file.is_gguf and (found := _IN_LAYER.fullmatch(name)):
            by_columns = found[2] == "ssm_out"
            order = self._converted_order(int(found[1]), found[2], shape[by_columns])
            if order is not None:
                index = np.argsort(order) if self._is_gguf else order
                if by_columns:
                    return _rearranged(a, lambda x: x[:, index], a.shape), b
                return a, _rearranged(b, lambda x: x[index], b.shape)
        return a, b

    def _converted_order(self, layer: int, part: str, size: int) -> Array | None:
        """Where llama.cpp's converter takes each row from, or for `ssm_out` each column."""
        file, rows, cache = self._file, np.arange(size), self._architecture.caches.get(layer)
        if self._gguf_architecture in _PERMUTED and cache and part in ("attn_q", "attn_k"):
            return rows.reshape(-1, 2, cache.key_size // 2).swapaxes(1, 2).reshape(-1)
        is_delta_net = self._gguf_architecture.startswith("qwen35") and not cache
        if is_delta_net and part in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out"):
            if not file.flag("ssm.v_head_reordered", default=True):
                return None
            groups = file.count("ssm.group_count", "linear_num_key_heads")
            heads = file.count("ssm.time_step_rank", "linear_num_value_heads")
            keys = 2 * groups * file.count("ssm.state_size", "linear_key_head_dim")
            values = rows[keys * (part == "attn_qkv") :]
            values[:] = values.reshape(groups, heads // groups, -1).swapaxes(0, 1).flatten()
            return rows
        return None


def _rearranged(
    weight: Weight, change: abc.Callable[[Array], Array], shape: tuple[int, ...]
) -> Weight:
    """A small matrix with its values in other places. Any read of it reads all of it."""
    dtype = weight.dtype if weight.dtype.block == 1 else dtypes.f32

    def source(start: int, stop: int) -> dtypes.Bytes:
        values = change(weight.dtype.decode(weight.read()).reshape(weight.shape))
        return dtype.encode(np.ascontiguousarray(values[start:stop]))

    return Weight(weight.name, dtype, shape, source)


def _is_zero(factors: Factors) -> bool:
    return not all(x.dtype.decode(x.read()).any() for x in (factors.a, factors.b))


def _is_copy(weight: Weight, base: Weight) -> bool:
    """Whether each row is the model's, up to the rounding of the coarser of their types.

    PEFT saves the whole embedding and head beside an adapter of either.
    """
    bits = min(8 * x.dtype.block_bytes / x.dtype.block for x in (weight, base))
    tolerance = max(2.0 ** (2.5 - bits), 2**-7)
    count, step = weight.shape[0], max(1, _COMPARED_AT_ONCE // math.prod(weight.shape[1:]))
    for start in range(0, count, step):
        ours, theirs = (
            x.dtype.decode(x.read(start, min(count, start + step))).astype(np.float32)
            for x in (weight, base)
        )
        error, norm = np.linalg.norm(ours - theirs, axis=-1), np.linalg.norm(ours, axis=-1)
        if (error > tolerance * np.maximum(norm, norm.mean())).any():
            return False
    return True
