"""The driver's connection to one worker: ordered calls, their replies, and liveness checks."""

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

MAX_CACHED_CALLS = 4096

_STARTUP_SECONDS = 60
_HEARTBEATS = 4
"""How many heartbeats a busy worker sends within OPDOCK_RAY_SILENCE."""
_POLL_SECONDS = 1.0

ray.cloudpickle.register_pickle_by_value(actor)
_Actor: Any = ray.remote(actor.OpdockWorker)


@dataclass(eq=False)
class Reply:
    ready: bool = False
    outcome: Any = None


class Link:
    """A connection to a new worker on `node`. Once it is lost, every call but `close` raises."""

    def __init__(self, node: Node) -> None:
        self.name = node.name
        self._max_silence = _seconds("OPDOCK_RAY_SILENCE", 30)
        self._max_busy = _seconds("OPDOCK_RAY_TIMEOUT", 600)
        self._deferred: list[bytes] = []
        self._exchanges: deque[Any] = deque()
        """Ray's futures, each of which gives a list of outcomes."""
        self._pending: deque[Reply] = deque()
        self._cache: OrderedDict[bytes, Any] = OrderedDict()
        self._silent = self._busy = self._last_poll = 0.0
        self._lost: str | None = None
        self._out_of_sync = False
        """Whether the pending replies may no longer match the calls that were sent."""
        # The actor reserves no resources, or Ray would hide and renumber the node's GPUs.
        self._actor = _Actor.options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
            enable_task_events=False,
            runtime_env={"env_vars": {"RAY_max_direct_call_object_size": str(INLINE_BYTES)}},
        ).remote()
        try:
            self._handshake(node)
        except BaseException:
            self.close()
            raise

    def call(self, name: str, *arguments: object) -> Any:
        return self.result(self.start(name, *arguments))

    def cached_call(self, name: str, *arguments: object) -> Any:
        """Make a call whose result never changes, or reuse its cached result."""
        call = _encode(name, arguments)
        key = hashlib.blake2b(call, digest_size=16).digest()
        if key not in self._cache:
            self._cache[key] = self.result(self._send(call))
            if len(self._cache) > MAX_CACHED_CALLS:
                self._cache.popitem(last=False)
        self._cache.move_to_end(key)
        return self._cache[key]

    def start(self, name: str, *arguments: object) -> Reply:
        return self._send(_encode(name, arguments))

    def defer(self, name: str, *arguments: object) -> None:
        """Queue a call with no result. It is sent with the next call, which gets its error."""
        self._check()
        call = _encode(name, arguments)
        if len(call) + sum(map(len, self._deferred)) > PART_BYTES:
            self.result(self._send(call))
        else:
            self._deferred.append(call)

    def flush(self) -> None:
        """Send the deferred calls now, and wait for nothing."""
        self._send(None)

    def result(self, reply: Reply, timeout: float | None = None) -> Any:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not reply.ready:
            self._poll(min(max(deadline - time.monotonic(), 0), _POLL_SECONDS))
            if not reply.ready and time.monotonic() >= deadline:
                raise DeviceTimeoutError(f"{self.name}: a run took more than {timeout:.3g} s")
        if isinstance(reply.outcome, Failure):
            raise reply.outcome.error(self.name)
        return reply.outcome

    def close(self, reason: str = "it was closed") -> None:
        if self._lost is None:
            self._lost = reason
            self._exchanges.clear()
            self._deferred.clear()
            if ray.is_initialized() and not cluster.is_forked():
                with contextlib.suppress(RayError):
                    ray.kill(self._actor)

    def _handshake(self, node: Node) -> None:
        seconds = max(_STARTUP_SECONDS, self._max_silence)
        try:
            theirs = ray.get(self._actor.builds.remote(), timeout=seconds)
            for name, ours in actor.builds().items():
                if theirs[name] != ours:
                    raise UnavailableError(
                        f"{name} is {ours} here, but {theirs[name]} on {node.name} ({node.host})"
                    )
            ray.get(self._actor.start.remote(self._max_silence / _HEARTBEATS), timeout=seconds)
        except GetTimeoutError:
            raise UnavailableError(f"{node.name} started no worker in {seconds:g} s") from None
        except RayError as error:
            raise UnavailableError(f"{node.name} cannot start a worker: {error}") from None

    def _send(self, call: bytes | None) -> Reply:
        self._check()
        if not self._pending:
            self._silent, self._busy, self._last_poll = 0.0, 0.0, time.monotonic()
        pieces, reply = Message(self._deferred, call).pieces(), Reply()
        with self._keeping_in_sync():
            self._deferred = []
            self._exchange(*pieces)
            self._pending.append(reply)
        return reply

    @contextlib.contextmanager
    def _keeping_in_sync(self) -> Iterator[None]:
        """Replies match calls only by order, so if this block is cut short the worker is lost."""
        self._out_of_sync = True
        yield
        self._out_of_sync = False

    def _exchange(self, *pieces: bytes) -> None:
        try:
            self._exchanges.append(self._actor.exchange.remote(*pieces))
        except RayError as error:
            self._fail("Ray cannot send to its worker", error)

    def _poll(self, seconds: float) -> None:
        """Receive the worker's next outcomes or heartbeat, if one comes within `seconds`."""
        self._check()
        if not self._exchanges:
            with self._keeping_in_sync():
                self._exchange()
        try:
            outcomes = ray.get(self._exchanges[0], timeout=seconds)
        except GetTimeoutError:
            outcomes = None
        except RayError as error:
            self._fail("its worker is gone", error)
        # Time that this process spent elsewhere, or suspended, does not count against the worker.
        now = time.monotonic()
        waited, self._last_poll = min(now - self._last_poll, _POLL_SECONDS), now
        self._silent = self._silent + waited if outcomes is None else 0.0
        self._busy = 0.0 if outcomes else self._busy + waited
        if outcomes is not None:
            with self._keeping_in_sync():
                self._exchanges.popleft()
                for outcome in outcomes:
                    reply = self._pending.popleft()
                    reply.outcome, reply.ready = outcome, True
        if self._silent > self._max_silence:
            self._fail(f"its worker was silent for {self._max_silence:g} s (OPDOCK_RAY_SILENCE)")
        if self._busy > self._max_busy:
            self._fail(f"one call took more than {self._max_busy:g} s (OPDOCK_RAY_TIMEOUT)")

    def _check(self) -> None:
        if cluster.is_forked():
            self.close(cluster.FORKED)
        if self._out_of_sync:
            self.close("a call to it was interrupted on its way")
        if not ray.is_initialized():  # Any use of Ray would now start a cluster of its own.
            self.close("this process has left the cluster")
        if self._lost:
            raise DeviceLostError(f"{self.name} is lost: {self._lost}")

    def _fail(self, reason: str, error: RayError | None = None) -> NoReturn:
        self.close(reason)
        # Ray's message is long and describes the cluster, so it is logged and not sent to clients.
        if error:
            log.warning("Ray on %s: %s", self.name, " ".join(str(error).split()))
        raise DeviceLostError(f"{self.name} is lost: {reason}") from None


def _encode(name: str, arguments: tuple[object, ...]) -> bytes:
    """Pickle one call now, so that the caller may reuse its data, and a bad call fails alone."""
    return pickle.dumps((name, arguments), protocol=5)


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable) or default
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise InputError(f"{variable} must be above 0 and below a million seconds, not {text!r}")
