"""The `tokenizer.ggml.*` keys of a GGUF file, checked for type as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Keys:
    metadata: Mapping[str, Any]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def __contains__(self, key: str) -> bool:
        return f"tokenizer.ggml.{key}" in self.metadata

    def get(self, key: str, default: T) -> T:
        value = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if not isinstance(value, type(default)):
            raise ValueError(f"{key} is {value!r:.40}, which is no {type(default).__name__}")
        return value

    def strings(self, key: str) -> list[str]:
        """An array of strings, with an empty one in the place of any that is not UTF-8."""
        values: list[Any] = self.get(key, [])
        if values and not isinstance(values[0], str | bytes):
            raise ValueError(f"{key} is not an array of str")
        if bytes not in set(map(type, values)):
            return values
        return ["" if isinstance(value, bytes) else value for value in values]

    def array(self, key: str, item: type[T], length: int | None = None) -> list[T]:
        """An array of numbers, which all have one type. An absent one is empty."""
        values: list[T] = self.get(key, [])
        if values and not isinstance(values[0], (int, float) if item is float else item):
            raise ValueError(f"{key} is not an array of {item.__name__}")
        if values and length not in (None, len(values)):
            raise ValueError(f"{key} has {len(values)} entries for {length} tokens")
        return values
