"""Each stage runs in processes of its own, so that a crash or a hang ends only that stage.

A stage yields its part of the report, in Markdown.
"""

import contextlib
import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import generated
from opdock import dtypes
from opdock_simt.runtime import StepDownWarning

_HERE = Path(__file__).parent
_TOLERANCE = 0.02
"""Of the logits, in relative L2. On a GPU PyTorch keeps every activation in f16."""


class StageError(Exception):
    pass


@dataclass(frozen=True)
class Check:
    device: str
    folder: Path
    small: bool
    seconds: float
    torch_device: str | None
    _began: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def work(self) -> list[object]:
        return ["--prompt", 16, "--gen", 2, "--runs", 1] if self.small else []

    def run(self, *arguments: object) -> str:
        """What Python prints with these arguments. It gets half of the time that is left."""
        limit = max(0.0, (self.seconds - self.elapsed) / 2)
        command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, encoding="utf-8") as child:
            try:
                output, messages = child.communicate(timeout=limit)
            except subprocess.TimeoutExpired:
                process = psutil.Process(child.pid)
                for each in *process.children(recursive=True), process:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
                raise StageError(f"it was stopped after {limit:.0f} s; see --seconds") from None
        if child.returncode:
            raise StageError(f"it exited with {child.returncode}\n{output}\n{messages[-4000:]}")
        if steps_down := [x for x in (output + messages).splitlines() if StepDownWarning.MARK in x]:
            raise StageError("\n".join(steps_down))
        return output

    def ask(self, *arguments: object) -> Any:
        return json.loads(self.run(*arguments).splitlines()[-1])

    def model(self, dtype: str) -> Path:
        path = self.folder / f"{dtype}.gguf"
        if not path.exists():
            sizes = generated.SMALL if self.small else generated.BILLION
            try:
                generated.write(path, sizes, dtypes.named(dtype))
            except OSError as error:
                path.unlink(missing_ok=True)
                raise StageError(f"cannot write a model ({error}); set TMPDIR") from None
        return path


def conformance(check: Check) -> Iterator[str]:
    output = check.run("-m", "opdock", "conform", check.device, "--profile", "quick")
    yield f"```text\n{output.strip()}\n```"


def fast_paths(check: Check) -> Iterator[str]:
    verdicts = check.ask(_HERE / "probes.py", "paths", check.device)
    yield from (f"- {path}: {verdict}" for path, verdict in verdicts.items())
    if not verdicts:
        yield "This backend has none that check themselves."


def bandwidth(check: Check) -> Iterator[str]:
    rates = check.ask(_HERE / "bandwidth.py", check.device, _operand_bytes(check))
    yield "| Op | GB/s | Of a copy |\n|---|--:|--:|"
    for name, rate in rates.items():
        yield f"| {name} | {rate / 1e9:.1f} | {rate / rates['copy']:.0%} |"


def each_op(check: Check) -> Iterator[str]:
    model = [check.model("q4_0")] if check.small else []
    output = check.run(
        "-m", "opdock", "bench", *model, "--ops", "--device", check.device, *check.work
    )
    yield "Each time includes one launch and one wait.\n"
    yield f"```text\n{output.strip()}\n```"


def model(check: Check) -> Iterator[str]:
    yield "| Tokens per second | Prefill | Decode |\n|---|--:|--:|"
    for dtype in "q4_0", "f16":
        bench = "bench", check.model(dtype), "--device", check.device, "--json"
        rates = check.ask("-m", "opdock", *bench, *check.work)
        yield f"| opdock {dtype} | {rates['prefill']:.1f} | {rates['decode']:.1f} |"
    if not importlib.util.find_spec("torch"):
        yield "\nPyTorch is not installed, so there is no comparison."
        return

    path, logits = check.model("f16"), check.folder / "logits.npy"
    place = ["--device", check.torch_device] if check.torch_device else []
    peer = check.ask(_HERE / "peer.py", path, logits, _operand_bytes(check), *place, *check.work)
    yield f"| {peer['name']} | {peer['prefill']:.1f} | {peer['decode']:.1f} |"
    yield f"\nPyTorch copies at {peer['copy'] / 1e9:.1f} GB/s."
    theirs = np.load(logits)
    check.run(_HERE / "probes.py", "logits", check.device, path, logits)
    distance = np.linalg.norm(np.load(logits) - theirs) / np.linalg.norm(theirs)
    yield f"The f16 logits are {distance:.1e} from PyTorch's, in relative L2."
    if not distance <= _TOLERANCE:
        raise StageError(f"the logits may differ by at most {_TOLERANCE}")


def _operand_bytes(check: Check) -> int:
    return 1 << 20 if check.small else 256 << 20


STAGES: dict[str, Callable[[Check], Iterator[str]]] = {
    "conformance": conformance,
    "fast-paths": fast_paths,
    "bandwidth": bandwidth,
    "ops": each_op,
    "model": model,
}
