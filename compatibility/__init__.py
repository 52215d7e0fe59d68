"""What holds a release to its promises. docs/compatibility.md has the rules."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FROZEN = ROOT / "compatibility" / "frozen"
MODEL = FROZEN / "samples" / "model.gguf"
