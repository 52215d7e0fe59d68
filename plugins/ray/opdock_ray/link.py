"""The driver's line to one worker: calls in order, their replies, and whether it still lives."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
import os
import pickle
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import ray
import ray.cloudpickle
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from opdock import DeviceLostError, DeviceTimeoutError, InputError, UnavailableError
from opdock_ray import actor, cluster
from opdock_ray.cluster import Node
from opdock_ray.wire import INLINE_BYTES, PART_BYTES, Failure, Message

log = logging.getLogger(__name__)

MAX_ANSWERS = 4096

_STARTING_SECONDS = 60
_BEATS = 4
"""The times that a busy worker speaks within the silence that it is allowed."""
_GLANCE_SECONDS = 1.0

ray.cloudpickle.register_pickle_by_value(actor)
_Actor: Any = ray.remote(actor.OpdockWorker)


@dataclass(eq=False)
class Reply:
    ready: bool = False
    outcome: Any = None


class Link:
    """Starts a worker on `node`. Once that is lost, every call but `close` says so at once."""

    def __init__(self, node: Node) -> None:
        self.name = node.name
        self._max_silence = _seconds("OPDOCK_RAY_SILENCE", 30)
        self._max_busy = _seconds("OPDOCK_RAY_TIMEOUT", 600)
        self._chores: list[bytes] = []
        self._exchanges: deque[Any] = deque()  # Ray's futures, each of any number of outcomes.
        self._awaited: deque[Reply] = deque()
        self._answers: OrderedDict[bytes, Any] = OrderedDict()
        self._silent = self._busy = self._looked = 0.0
        self._lost: str | None = None
        self._torn = False
        """Whether the replies that are awaited may not match the calls that were sent."""
        # It reserves nothing, since Ray would hide and renumber the GPUs that the user names.
        self._actor = _Actor.options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
            enable_task_events=False,
            runtime_env={"env_vars": {"RAY_max_direct_call_object_size": str(INLINE_BYTES)}},
        ).remote()
        try:
            self._greet(node)
        except BaseException:
            self.close()
            raise

    def call(self, name: str, *arguments: object) -> Any:
        return self.result(self.start(name, *arguments))

    def ask(self, name: str, *arguments: object) -> Any:
        """A call whose answer never changes, and so is remembered."""
        question = _encode(name, arguments)
        key = hashlib.blake2b(question, digest_size=16).digest()
        if key not in self._answers:
            self._answers[key] = self.result(self._send(question))
            if len(self._answers) > MAX_ANSWERS:
                self._answers.popitem(last=False)
        self._answers.move_to_end(key)
        return self._answers[key]

    def start(self, name: str, *arguments: object) -> Reply:
        return self._send(_encode(name, arguments))

    def defer(self, name: str, *arguments: object) -> None:
        """A call with no result, which travels with the next one and fails it if it fails."""
        self._check()
        chore = _encode(name, arguments)
        if len(chore) + sum(map(len, self._chores)) > PART_BYTES:
            self.result(self._send(chore))
        else:
            self._chores.append(chore)

    def flush(self) -> None:
        """Send the deferred calls now, and wait for nothing."""
        self._send(None)

    def result(self, reply: Reply, timeout: float | None = None) -> Any:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not reply.ready:
            self._listen(min(max(deadline - time.monotonic(), 0), _GLANCE_SECONDS))
            if not reply.ready and time.monotonic() >= deadline:
                raise DeviceTimeoutError(f"{self.name}: a run took more than {timeout:.3g} s")
        if isinstance(reply.outcome, Failure):
            raise reply.outcome.error(self.name)
        return reply.outcome

    def close(self, reason: str = "it was closed") -> None:
        if self._lost is None:
            self._lost = reason
            self._exchanges.clear()
            self._chores.clear()
            if ray.is_initialized() and not cluster.is_inherited():
                with contextlib.suppress(RayError):
                    ray.kill(self._actor)

    def _greet(self, node: Node) -> None:
        seconds = max(_STARTING_SECONDS, self._max_silence)
        try:
            theirs = ray.get(self._actor.builds.remote(), timeout=seconds)
            for name, ours in actor.builds().items():
                if theirs[name] != ours:
                    raise UnavailableError(
                        f"{name} is {ours} here, but {theirs[name]} on {node.name} ({node.host})"
                    )
            ray.get(self._actor.start.remote(self._max_silence / _BEATS), timeout=seconds)
        except GetTimeoutError:
            raise UnavailableError(f"{node.name} started no worker in {seconds:g} s") from None
        except RayError as error:
            raise UnavailableError(f"{node.name} cannot start a worker: {error}") from None

    def _send(self, call: bytes | None) -> Reply:
        self._check()
        if not self._awaited:
            self._silent, self._busy, self._looked = 0.0, 0.0, time.monotonic()
        pieces, reply = Message(self._chores, call).pieces(), Reply()
        with self._matching():
            self._chores = []
            self._exchange(*pieces)
            self._awaited.append(reply)
        return reply

    @contextlib.contextmanager
    def _matching(self) -> Iterator[None]:
        """Replies match calls only by order, so if this block is cut short the worker is lost."""
        self._torn = True
        yield
        self._torn = False

    def _exchange(self, *pieces: bytes) -> None:
        try:
            self._exchanges.append(self._actor.exchange.remote(*pieces))
        except RayError as error:
            self._lose("Ray cannot send to its worker", error)

    def _listen(self, seconds: float) -> None:
        """Take the worker's next answer, if it comes within `seconds`."""
        self._check()
        if not self._exchanges:
            with self._matching():
                self._exchange()
        try:
            outcomes = ray.get(self._exchanges[0], timeout=seconds)
        except GetTimeoutError:
            outcomes = None
        except RayError as error:
            self._lose("its worker is gone", error)
        # Time in which this process was away, or was itself suspended, is not held against it.
        now = time.monotonic()
        waited, self._looked = min(now - self._looked, _GLANCE_SECONDS), now
        self._silent = self._silent + waited if outcomes is None else 0.0
        self._busy = 0.0 if outcomes else self._busy + waited
        if outcomes is not None:
            with self._matching():
                self._exchanges.popleft()
                for outcome in outcomes:
                    reply = self._awaited.popleft()
                    reply.outcome, reply.ready = outcome, True
        if self._silent > self._max_silence:
            self._lose(f"its worker was silent for {self._max_silence:g} s (OPDOCK_RAY_SILENCE)")
        if self._busy > self._max_busy:
            self._lose(f"one call took more than {self._max_busy:g} s (OPDOCK_RAY_TIMEOUT)")

    def _check(self) -> None:
        if cluster.is_inherited():
            self.close(cluster.FORKED)
        if self._torn:
            self.close("a call to it was interrupted on its way")
        if not ray.is_initialized():  # Any use of Ray would now start a cluster of its own.
            self.close("this process has left the cluster")
        if self._lost:
            raise DeviceLostError(f"{self.name} is lost: {self._lost}")

    def _lose(self, reason: str, error: RayError | None = None) -> NoReturn:
        self.close(reason)
        # Ray's account is long, and tells of the cluster, so a server's clients get none.
        if error:
            log.warning("Ray on %s: %s", self.name, " ".join(str(error).split()))
        raise DeviceLostError(f"{self.name} is lost: {reason}") from None


def _encode(name: str, arguments: tuple[object, ...]) -> bytes:
    """Pickled apart and at once: the caller may change its data, and a bad call fails alone."""
    return pickle.dumps((name, arguments), protocol=5)


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable) or default
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise InputError(f"{variable} must be above 0 and below a million seconds, not {text!r}")
