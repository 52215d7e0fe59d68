"""A folder's model in GGUF's terms, as `opdock quantize` writes it.

A family names each setting by both its keys, and each tensor by GGUF's name. So building it from a
folder tells most of what a GGUF file needs. Its `export` method adds the rest.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opdock import Weight
from opdock_llm.modeling import weights
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.windows import all_but_every


@dataclass
class Export:
    architecture: str
    keys: dict[str, Any] = field(default_factory=dict)
    """Without the architecture's prefix."""
    tensors: dict[str, Weight] = field(default_factory=dict)

    def change(self, endings: str | tuple[str, ...], function: Callable[[Weight], Weight]) -> None:
        """Apply a function to each tensor whose name ends so."""
        self.tensors |= {k: function(x) for k, x in self.tensors.items() if k.endswith(endings)}

    def add_vector(self, name: str, values: Any) -> None:
        self.tensors[name] = Weight.from_array(name, np.asarray(values, np.float32))

    def by_layer(self, key: str, values: Sequence[int]) -> None:
        """A count that is stored once if it is the same in every layer."""
        if values:
            self.keys[key] = values[0] if len(set(values)) == 1 else list(values)

    def windows(self, windows: Sequence[int | None], period: int | None) -> None:
        """Each layer's window. `period` is that of the global layers, in most of the family."""
        sliding = [window is not None for window in windows]
        self.keys["attention.sliding_window"] = max(window or 0 for window in windows)

        def repeats(period: int | None) -> bool:
            return sliding == all_but_every(period or len(sliding) + 1, len(sliding))

        if any(sliding) and not repeats(period):
            own = [*sliding, False].index(False) + 1
            self.keys["attention.sliding_window_pattern"] = own if repeats(own) else sliding

    def add_ffn_sizes(self) -> None:
        """The keys that llama.cpp needs, and that opdock takes from the tensors' shapes."""

        def extents(ending: str, axis: int) -> list[int]:
            return [x.shape[axis] for name, x in self.tensors.items() if name.endswith(ending)]

        routed = extents("ffn_down_exps.weight", -1)
        self.by_layer("feed_forward_length", extents("ffn_down.weight", -1) or routed)
        self.by_layer("expert_feed_forward_length", routed)
        self.by_layer("expert_shared_feed_forward_length", extents("ffn_down_shexp.weight", -1))
        self.by_layer("expert_count", extents("ffn_down_exps.weight", 0))

    def split_experts(self) -> None:
        """Store the experts' gate and up projections apart, as every llama.cpp reads them."""
        for name in [name for name in self.tensors if name.endswith("gate_up_exps.weight")]:
            halves = np.split(np.arange((both := self.tensors.pop(name)).shape[1]), 2)
            for part, rows in zip(("gate", "up"), halves, strict=True):
                self.tensors[name.replace("gate_up", part)] = weights.taken(both, rows, axis=1)

    def beyond_llama_cpp(self, what: str) -> None:
        """Warn of something that the file states, but that only opdock follows."""
        warnings.warn(
            f"llama.cpp's {self.architecture} lacks {what}, so only opdock runs this file as the "
            "original runs",
            stacklevel=2,
        )


@dataclass(frozen=True)
class RecordingFile(ModelFile):
    """A folder that notes each setting and tensor that its family takes."""

    export: Export = field(default_factory=lambda: Export(""))

    def number(self, gguf: str | None, *hugging_face: str, default: float | None = None) -> float:
        value = super().number(gguf, *hugging_face, default=default)
        self._note(gguf, hugging_face, value)
        return value

    def count(self, gguf: str | None, *hugging_face: str, default: int | None = None) -> int:
        value = super().count(gguf, *hugging_face, default=default)
        self._note(gguf, hugging_face, value)
        return value

    def weight(self, name: str, *shape: int | None, exact: bool = False) -> Weight:
        weight = super().weight(name, *shape, exact=exact)
        self.export.tensors[name] = replace(weight, name=name)
        return weight

    def _note(self, gguf: str | None, hugging_face: Sequence[str], value: float) -> None:
        # The keys of RoPE and of windows do not mean the same in both forms.
        if gguf and hugging_face and not gguf.startswith(("rope.", "attention.sliding_window")):
            self.export.keys[gguf] = value
