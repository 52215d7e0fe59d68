"""Runs GCC, on copies of the sources."""

import hashlib
import subprocess
import threading
from pathlib import Path

from .mutants import Sources

ROOT = Path(__file__).resolve().parents[2]
PRELUDE = Path(__file__).with_name("mutants.h")


class ToolError(Exception):
    """The measurement cannot go on, for a reason that says nothing about a mutant."""


class CompileError(ToolError):
    """A compiler or another tool refused its input."""


class InconclusiveError(ToolError):
    """A subject failed, but perhaps not through any fault in the kernels."""


def run(*command: object, cwd: Path | None = None) -> str:
    words = list(map(str, command))
    try:
        done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    except FileNotFoundError:
        raise ToolError(f"{words[0]} is not installed") from None
    if done.returncode:
        kind = CompileError if done.returncode > 0 else ToolError
        raise kind(f"{words[0]} failed:\n{done.stderr[:4000]}")
    return done.stdout


def make(output: Path, *command: object) -> Path:
    """Run a compiler in the output's folder, unless the output is there. It appears whole."""
    if not output.exists():
        # Two handles on a device may ask for one kernel at once.
        partial = output.with_name(f"{output.name}.{threading.get_ident()}.part")
        run(*command, "-o", partial.name, cwd=output.parent)
        partial.replace(output)
    return output


def write(sources: Sources, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        (folder / name).write_text(text, "utf-8")
    return folder


def read(*paths: Path) -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(paths)}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
