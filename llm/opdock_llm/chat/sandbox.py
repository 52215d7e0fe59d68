"""Running an untrusted template within limits of time, memory and output.

Jinja's own sandbox keeps a template from Python's internals, but cannot bound what it spends. So
templates are compiled and run by `renderer`, in worker processes that can be limited and killed.
"""

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from opdock import InputError, OpdockError

T = TypeVar("T")

MAX_SECONDS = 10
"""The limit on a template's CPU time, which a busy machine does not use up."""
MAX_WORKERS = 4

# What any chat may take, and how much more for each byte of its variables as JSON.
_BASE_MEMORY, _MEMORY_PER_BYTE = 256 << 20, 32
_BASE_LENGTH, _LENGTH_PER_BYTE = 1 << 20, 8
_POLL_SECONDS = 0.02
_TIMED_OUT = 1 if sys.platform == "win32" else -signal.SIGPROF
"""The exit status of a worker whose time ran out."""

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
"""Whoever sets this event no longer wants what is being rendered in that context."""


@dataclass
class _Spent:
    seconds: float = 0


_shared: ContextVar[_Spent | None] = ContextVar("shared", default=None)


class StoppedError(InputError):
    """A template was not allowed to finish."""


class _Limits(NamedTuple):
    seconds: float
    memory_bytes: int
    output_characters: int
    """This limit bounds the tokenizer's work too."""

    def exceeded(self, limit: str) -> StoppedError:
        causes = {
            "seconds": f"ran for more than {MAX_SECONDS} s",
            "memory": f"needs more than {self.memory_bytes >> 20:,} MiB of memory",
            "length": f"wrote more than {self.output_characters:,} characters",
        }
        return StoppedError(f"the chat template {causes[limit]}")


@contextlib.contextmanager
def shared_time() -> Iterator[None]:
    """Makes `MAX_SECONDS` the limit on all the renders within it together."""
    token = _shared.set(_shared.get() or _Spent())
    try:
        yield
    finally:
        _shared.reset(token)


def check(source: str) -> None:
    """Raises an `InputError` unless the template compiles."""
    render(source, None)


def render(source: str, variables: Mapping[str, Any] | None) -> str:
    """The template's output. With no `variables` it is only compiled."""
    try:
        data = json.dumps(variables, default=_as_json)
    except (TypeError, ValueError) as error:
        raise InputError(f"a chat must hold only what JSON can: {error}") from None
    memory = _BASE_MEMORY + _MEMORY_PER_BYTE * len(data)
    spent, length = _shared.get() or _Spent(), _BASE_LENGTH + _LENGTH_PER_BYTE * len(data)
    limits = _Limits(MAX_SECONDS - spent.seconds, memory, length)
    if limits.seconds <= 0:
        raise limits.exceeded("seconds")
    request = f"[{json.dumps(limits)}, {json.dumps(source)}, {data}]\n".encode()
    worker = None
    try:
        while worker is None:
            worker = _poll(_idle)
        answer = worker.ask(request, limits)
    finally:
        if worker:
            _idle.put(worker)
    spent.seconds += answer["seconds"]
    if "error" in answer:
        raise InputError(f"the chat template {answer['error']}")
    return str(answer["text"])


def _as_json(value: Any) -> Any:
    """A caller's messages may hold objects, such as the tool calls of OpenAI's client."""
    return dict(value) if isinstance(value, Mapping) else getattr(value, "__dict__", str(value))


class _Worker:
    """A renderer's process, which starts on first use and again after it was stopped."""

    _process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes, limits: _Limits) -> dict[str, Any]:
        try:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = _start_renderer()
            answer = _exchange(self._process, request, limits)
            if "exceeded" in answer:
                raise limits.exceeded(answer["exceeded"])
            return answer
        except BaseException:
            self.stop()  # Otherwise the next chat could get this one's prompt.
            raise

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self.disown()

    def disown(self) -> None:
        """Closes the pipes without flushing them, and leaves the process alone."""
        process, self._process = self._process, None
        if process:
            process.poll()  # After a fork, this tells `Popen` that it has no child to wait for.
            pipes: Any = process.stdin, process.stdout
            for pipe in pipes:
                pipe.raw.close()


def _start_renderer() -> subprocess.Popen[bytes]:
    # On Windows a virtual environment's Python is only a launcher, whose memory says nothing.
    python = vars(sys)["_base_executable"] if sys.platform == "win32" else sys.executable
    try:
        return subprocess.Popen(
            [python, "-S", "-P", Path(__file__).with_name("renderer.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
    except OSError as error:
        raise OpdockError(f"the process that runs chat templates cannot start: {error}") from None


def _exchange(process: subprocess.Popen[bytes], request: bytes, limits: _Limits) -> dict[str, Any]:
    """The answer to a request. A thread waits for it, as Windows has no timeouts on pipes."""
    lines = queue.Queue[bytes]()

    def talk() -> None:
        assert process.stdin
        assert process.stdout
        line = b""
        try:
            with contextlib.suppress(OSError, ValueError):  # The worker was stopped.
                process.stdin.write(request)
                process.stdin.flush()
                line = process.stdout.readline()
        finally:
            lines.put(line)

    talker = threading.Thread(target=talk, name="chat template", daemon=True)
    talker.start()
    try:
        while (line := _poll(lines)) is None:
            with contextlib.suppress(psutil.Error):  # On macOS and Windows this is the only limit.
                if psutil.Process(process.pid).memory_info().rss > limits.memory_bytes:
                    raise limits.exceeded("memory")
    except BaseException:
        process.kill()
        talker.join()  # It must be done with the pipes before they are closed.
        raise
    if line.endswith(b"\n"):
        answer: dict[str, Any] = json.loads(line)
        return answer
    if (status := process.wait()) == _TIMED_OUT:
        raise limits.exceeded("seconds")
    raise StoppedError(f"the process that ran the chat template ended with status {status}")


def _poll(items: queue.Queue[T]) -> T | None:
    """The next item, if one comes soon and the prompt is still wanted."""
    if (event := abandoned.get()) and event.is_set():
        raise StoppedError("nobody is waiting for this prompt")
    try:
        return items.get(timeout=_POLL_SECONDS)
    except queue.Empty:
        return None


def _reset() -> None:
    """After a fork the processes are the parent's, and the threads that used them are gone."""
    global _idle
    _idle = queue.LifoQueue()
    for worker in _WORKERS:
        worker.disown()
        _idle.put(worker)


_WORKERS = [_Worker() for _ in range(MAX_WORKERS)]
_idle: queue.LifoQueue[_Worker]
"""The worker that was used last is used next, so more start only when chats overlap."""
_reset()
for _worker in _WORKERS:
    atexit.register(_worker.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset)
