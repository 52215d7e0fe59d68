"""The flags that load LoRA adapters."""

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, flag, quoted_lists


class LoraFlags(FlagGroup, title="LoRA adapters"):
    lora: list[str] | None = flag("--lora FILES")
    """Adapters, as a comma list of GGUF files, PEFT folders or hub names. Repeatable."""
    lora_scaled: list[str] | None = flag("--lora-scaled FILE:SCALE,...")
    """Adapters with scales other than 1. Their ids follow those of --lora."""
    lora_unapplied: bool = flag("--lora-init-without-apply", False)
    """Load them at the scale 0, for requests to choose among."""

    def adapters(self) -> list[tuple[str, float]]:
        pairs = [(path, 1.0) for path in quoted_lists("--lora", self.lora)]
        for entry in quoted_lists("--lora-scaled", self.lora_scaled):
            path, _, scale = entry.rpartition(":")
            try:
                pairs.append((path, float(scale if path else "")))
            except ValueError:
                raise InputError(f"--lora-scaled takes FILE:SCALE, not {entry!r}") from None
        return [(path, 0.0 if self.lora_unapplied else scale) for path, scale in pairs]
