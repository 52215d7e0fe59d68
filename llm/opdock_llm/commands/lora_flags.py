"""The flags that load LoRA adapters."""

import csv

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, flag


class LoraFlags(FlagGroup, title="LoRA adapters"):
    lora: list[str] | None = flag("--lora FILES")
    """Adapters, as a comma list of GGUF files, PEFT folders or hub names. Repeatable."""
    lora_scaled: list[str] | None = flag("--lora-scaled FILE:SCALE,...")
    """Adapters with scales other than 1. Their ids follow those of --lora."""
    lora_unapplied: bool = flag("--lora-init-without-apply", False)
    """Load them at the scale 0, for requests to choose among."""

    def adapters(self) -> list[tuple[str, float]]:
        pairs = [(path, 1.0) for path in _entries("--lora", self.lora)]
        for entry in _entries("--lora-scaled", self.lora_scaled):
            path, _, scale = entry.rpartition(":")
            try:
                pairs.append((path, float(scale if path else "")))
            except ValueError:
                raise InputError(f"--lora-scaled takes FILE:SCALE, not {entry!r}") from None
        return [(path, 0.0 if self.lora_unapplied else scale) for path, scale in pairs]


def _entries(name: str, given: list[str] | None) -> list[str]:
    """As in llama.cpp, an entry that has a comma goes in double quotes."""
    try:
        rows = [next(csv.reader([text])) or [""] for text in given or ()]
    except csv.Error as error:
        raise InputError(f"{name} is no comma list: {error}") from None
    if not all(entries := [entry for row in rows for entry in row]):
        raise InputError(f"{name} has an empty entry")
    return entries
