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
from opdock.backend import Array
from opdock_simt.runtime import StepDownWarning

_HERE = Path(__file__).parent
_TOLERANCES = {"q4_0": 0.08, "f16": 0.02}
"""Of each token's logits, in relative L2.

On a GPU PyTorch keeps every activation in f16, and for block weights opdock rounds them to int8.
"""
_REQUIRED = "cuBLAS", "hipBLAS"
"""Without its library, prefill takes another path than the one that users get."""
_TAIL = 4000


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
        command, pipe = [sys.executable, "-u", *map(str, arguments)], subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, encoding="utf-8") as child:
            try:
                output, messages = child.communicate(timeout=limit)
            except subprocess.TimeoutExpired:
                last = _stop(child)
                raise StageError(
                    f"it was stopped after {limit:.0f} s; see --seconds\n{last}"
                ) from None
            except KeyboardInterrupt:
                raise KeyboardInterrupt(_stop(child)) from None
        if child.returncode:
            raise StageError(f"it exited with {child.returncode}\n{output}\n{messages[-_TAIL:]}")
        if steps_down := [x for x in (output + messages).splitlines() if StepDownWarning.MARK in x]:
            raise StageError("\n".join(steps_down))
        return output

    def ask(self, *arguments: object) -> Any:
        output = self.run(*arguments)
        try:
            return json.loads(output.rstrip().rpartition("\n")[2])
        except json.JSONDecodeError:
            raise StageError(f"its last line is not JSON\n{output[-_TAIL:]}") from None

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


def _stop(child: "subprocess.Popen[str]") -> str:
    """Kills it and its workers, and gives the end of what they printed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(child.pid)
        for each in process, *process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    try:
        return "\n".join(text[-_TAIL:] for text in child.communicate(timeout=5))
    except subprocess.TimeoutExpired:
        return "Its output is still held open."


def conformance(check: Check) -> Iterator[str]:
    output = check.run("-m", "opdock", "conform", check.device, "--profile", "quick")
    yield f"```text\n{output.strip()}\n```"


def fast_paths(check: Check) -> Iterator[str]:
    verdicts = check.ask(_HERE / "probes.py", "paths", check.device)
    yield from (f"- {path}: {verdict}" for path, verdict in verdicts.items())
    if not verdicts:
        yield "This backend has none that check themselves."
    for path, verdict in verdicts.items():
        if verdict != "ok" and (path in _REQUIRED or not verdict.startswith("absent")):
            raise StageError(f"{path}: {verdict}")


def bandwidth(check: Check) -> Iterator[str]:
    rates = check.ask(_HERE / "bandwidth.py", check.device, _operand_bytes(check))
    if copy := rates["driver"]:
        yield f"The driver copies at {copy / 1e9:.1f} GB/s, counting reads and writes.\n"
    else:
        copy = rates["ops"]["copy"]
        yield "No copy by this backend's driver is known, so its own `copy` op stands in.\n"
    yield "| Op | GB/s | Of a copy |\n|---|--:|--:|"
    for name, rate in rates["ops"].items():
        yield f"| {name} | {rate / 1e9:.1f} | {rate / copy:.0%} |"


def each_op(check: Check) -> Iterator[str]:
    model = [check.model("q4_0")] if check.small else []
    output = check.run(
        "-m", "opdock", "bench", *model, "--ops", "--device", check.device, *check.work
    )
    yield "Each time includes one launch and one wait.\n"
    yield f"```text\n{output.strip()}\n```"


def model(check: Check) -> Iterator[str]:
    yield "| Tokens per second | Prefill | Decode |\n|---|--:|--:|"
    depth = 16 if check.small else 3072
    loads = [("f16",), ("q4_0",), ("q4_0", f"--depth={depth}"), ("q4_0", "--parallel=16")]
    for dtype, *options in loads:
        bench = "bench", check.model(dtype), "--device", check.device, "--json"
        rates = check.ask("-m", "opdock", *bench, *check.work, *options)
        name = " ".join(["opdock", dtype, *options])
        yield f"| {name} | {rates['prefill']:.1f} | {rates['decode']:.1f} |"

    paths = [check.model(dtype) for dtype in _TOLERANCES]
    ours, theirs = check.folder / "ours.npy", check.folder / "theirs.npy"
    if importlib.util.find_spec("torch"):
        oracle, place = "PyTorch", ["--device", check.torch_device] if check.torch_device else []
        size = _operand_bytes(check)
        peer = check.ask(_HERE / "peer.py", theirs, size, *paths, *place, *check.work)
        yield f"| {peer['name']} | {peer['prefill']:.1f} | {peer['decode']:.1f} |"
        yield f"\nPyTorch copies at {peer['copy'] / 1e9:.1f} GB/s."
    else:
        oracle = "reference" if check.device.partition(":")[0] == "cpu" else "cpu"
        yield "\nPyTorch is not installed, so it is not timed."
        check.run(_HERE / "probes.py", "logits", oracle, theirs, *paths)
    check.run(_HERE / "probes.py", "logits", check.device, ours, *paths)
    yield from compare(np.load(ours), np.load(theirs), oracle)


def compare(ours: Array, theirs: Array, oracle: str) -> Iterator[str]:
    """Each is `[types, tokens, vocabulary]`."""
    distances = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
    yield f"\n| Worst token's logits, in relative L2 from {oracle} | Prefill | Decode | Allowed |"
    yield "|---|--:|--:|--:|"
    wrong = []
    for (dtype, allowed), each in zip(_TOLERANCES.items(), distances, strict=True):
        prefill, decode = (part.max() for part in np.split(each, [generated.WANTED]))
        yield f"| {dtype} | {prefill:.1e} | {decode:.1e} | {allowed} |"
        if not each.max() <= allowed:
            wrong.append(dtype)
    if wrong:
        raise StageError(f"the logits are too far from {oracle} in {' and '.join(wrong)}")


def _operand_bytes(check: Check) -> int:
    return 1 << 20 if check.small else 256 << 20


STAGES: dict[str, Callable[[Check], Iterator[str]]] = {
    "conformance": conformance,
    "fast-paths": fast_paths,
    "bandwidth": bandwidth,
    "ops": each_op,
    "model": model,
}
