"""The `tokenizer.ggml.*` keys of a GGUF file, checked for type as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Keys:
    metadata: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return f"tokenizer.ggml.{key}" in self.metadata

    def get(self, key: str, default: T) -> T:
        value = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if not isinstance(value, type(default)):
            raise ValueError(f"{key} is {value!r:.40}, which is no {type(default).__name__}")
        return value

    def array(self, key: str, item: type[T], length: int | None = None) -> list[T]:
        """A GGUF array, whose items all have one type. An absent one is empty."""
        values: list[T] = self.get(key, [])
        if values and not isinstance(values[0], (int, float) if item is float else item):
            raise ValueError(f"{key} is not an array of {item.__name__}")
        if values and length not in (None, len(values)):
            raise ValueError(f"{key} has {len(values)} entries for {length} tokens")
        return values
