"""What every stage is told."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]
"""One result, by column. If its `ok` is False the stage goes on, but has failed."""


@dataclass(frozen=True)
class Settings:
    device: str
    small: bool
    folder: Path
    """For files that last only as long as the run."""
    report: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.gguf"

    @property
    def expected_logits(self) -> Path:
        return self.folder / "logits.npy"

    @property
    def uncached_bytes(self) -> int:
        """Twice the largest cache of any GPU, so that timed operands come from memory."""
        return 1 << 18 if self.small else 512 << 20

    def beside_report(self, suffix: str) -> Path:
        return self.report.with_name(self.report.stem + suffix)
