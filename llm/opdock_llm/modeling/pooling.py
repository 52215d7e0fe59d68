"""How the hidden states of a text's tokens become one vector, or one score. It runs on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from opdock import InputError, Weight
from opdock.backend import Array
from opdock_llm.modeling import weights
from opdock_llm.modeling.model_file import ModelFile

POOLINGS = ("none", "mean", "cls", "last", "rank")
"""Those that a user may ask for, in the order of GGUF's `pooling_type`."""
NO_NORM, EUCLIDEAN = -1, 2

Stage: TypeAlias = Callable[[Array], Array]

ACTIVATIONS: Mapping[str, Stage] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
}
_INT16_RANGE = 32760
"""The largest magnitude in a vector that `--embd-normalize 0` has scaled."""


@dataclass(frozen=True, eq=False)
class Dense:
    """A small layer after the pooling."""

    weight: Array
    bias: Array | float
    activation: Stage

    @classmethod
    def read(cls, weight: Weight, bias: Weight | None, activation: Stage) -> "Dense":
        return cls(_values(weight), _values(bias) if bias else 0.0, activation)

    @classmethod
    def named(cls, file: ModelFile, name: str, inputs: int, activation: Stage) -> "Dense":
        weight = file.weight(f"{name}.weight", None, inputs, exact=True)
        has_bias = f"{name}.bias" in file
        bias = file.weight(f"{name}.bias", weight.shape[0]) if has_bias else None
        return cls.read(weight, bias, activation)

    @classmethod
    def of_rows(cls, weight: Weight, bias: Weight | None, rows: list[int]) -> "Dense":
        """Some outputs of a large layer, whose other rows are not read."""
        matrix = np.concatenate([_values(weights.rows(weight, at, at + 1)) for at in rows])
        return cls(matrix, _values(bias)[rows] if bias else 0.0, ACTIVATIONS["identity"])

    def __call__(self, x: Array) -> Array:
        # Unlike a matmul, this starts none of BLAS's threads, which would spin beside the model's.
        return self.activation(np.einsum("oi,i->o", self.weight, x) + self.bias)


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    """One of `POOLINGS`, or several of those that `Pooler` has, whose results are joined."""
    size: int
    """The length of a vector."""
    stages: tuple[Stage, ...] = ()
    per_token: bool = False
    """Whether the stages also apply with no pooling, as GGUF's do."""
    normalize: int = EUCLIDEAN
    """As `normalized` takes it."""
    max_length: int | None = None
    """The most tokens in an input, if the model was tuned for fewer than its context."""
    dimensions: int | None = None
    prefix: str = ""
    """What goes before each text or query. For a decoder that reranks, it is the instruction."""
    lower_case: bool = False
    stated: bool = False
    """Whether the model's files or the user have said that it is for embedding."""
    classifier: tuple[Stage, ...] = ()
    """A reranker's layers, from the state of one token to a score."""
    scores_by_head: bool = False
    """Whether the classifier is made of rows of the model's head."""

    def as_asked(self, mode: str | None, normalize: int | None, width: int) -> "Pooling":
        """With the user's choices in the place of the model's."""
        result = self
        if mode is not None:
            if mode not in POOLINGS:
                raise InputError(f"pooling must be one of {', '.join(POOLINGS)}, not {mode!r:.40}")
            if len(self.modes) > 1 or (mode == "none" and not self.per_token):
                # Its stages are not for this result.
                result = replace(result, size=width, stages=(), dimensions=None)
            result = replace(result, modes=(mode,), stated=True)
        return result if normalize is None else replace(result, normalize=checked_norm(normalize))


class Pooler:
    """Pools one text's hidden states as they come. How they are cut up changes no bit."""

    def __init__(self, modes: tuple[str, ...], length: int) -> None:
        self._modes, self._length = modes, length
        self._kept: dict[str, Array] = {}

    @property
    def needs_every_row(self) -> bool:
        return needs_every_row(self._modes)

    def add(self, stop: int, rows: Array) -> None:
        """Take the states of the tokens before `stop`. It starts again at the text's first."""
        start = stop - len(rows)
        for mode in self._modes:
            earlier = [self._kept[mode]] if start and mode in self._kept else []
            if mode == "none":
                self._kept[mode] = np.concatenate([*earlier, rows])
            elif mode == "cls":
                self._kept[mode] = earlier[0] if earlier else rows[:1].copy()
            elif mode == "last":
                self._kept[mode] = rows[-1:].copy()
            elif mode == "max":
                self._kept[mode] = np.concatenate([*earlier, rows]).max(axis=0, keepdims=True)
            else:
                weights = np.arange(start, stop)[:, None] + 1.0 if mode == "weightedmean" else 1
                terms = np.concatenate([*earlier, rows * weights], dtype=np.float64)
                self._kept[mode] = terms.sum(axis=0, keepdims=True)

    def result(self) -> Array:
        """One row, or with no pooling, a row for each token."""
        n = self._length
        divisors = {"mean": n, "mean_sqrt_len_tokens": n**0.5, "weightedmean": n * (n + 1) / 2}
        parts = [self._kept[mode] / divisors.get(mode, 1) for mode in self._modes]
        return np.concatenate(parts, axis=1)


def needs_every_row(modes: tuple[str, ...]) -> bool:
    """Whether a decoder must give the state of each token. Its rank is by the last one's."""
    return modes not in (("last",), ("rank",))


def checked_norm(norm: int) -> int:
    if type(norm) is not int or not NO_NORM <= norm < 2**31:
        raise InputError(f"embd_normalize must be a whole number, -1 or more, not {norm!r:.40}")
    return norm


def normalized(x: Array, norm: int = EUCLIDEAN) -> Array:
    """`x` at a p-norm of 1. With -1 it stays as it is, and with 0 it fills the range of int16."""
    if norm == NO_NORM or not (largest := np.abs(x).max()):
        return x
    x = x.astype(np.float64) / largest
    result: Array = x / np.linalg.vector_norm(x, ord=norm) if norm else x * _INT16_RANGE
    return result


def _values(weight: Weight) -> Array:
    return weight.dtype.decode(weight.read()).reshape(weight.shape).astype(np.float32)
