"""The lock on an engine's steps, which neither an interrupt nor a fork can leave taken.

No statement releases it, since an interrupt could come just before that statement. Instead each
thread queues a ticket, which is live for as long as the thread is inside one `with` statement over
native locks. The interpreter ends that statement however it is left, and the holder is whoever has
the first live ticket. Those statements take one line each, so that not even a tracer can raise
between the body and the exit.
"""

import os
import threading
from collections import deque
from collections.abc import Callable

from opdock import OpdockError


class _Ticket:
    """One thread's place in the queue."""

    def __init__(self) -> None:
        self._process, self.thread = os.getpid(), threading.get_ident()
        # Waiters pass through the gate, so only the flag tells whether the owner is still there.
        self._gate, self._flag = threading.Lock(), threading.Lock()

    @property
    def live(self) -> bool:
        return self._flag.locked() and self._process == os.getpid()

    def hold(self, work: Callable[[], None]) -> None:
        with self._gate, self._flag: work()  # fmt: skip  # noqa: E701

    def wait(self) -> None:
        if self.live:
            with self._gate: pass  # fmt: skip  # noqa: E701


class StepLock:
    """Threads get it in the order in which they ask, and can leave it work without waiting."""

    def __init__(self) -> None:
        self._tickets: list[_Ticket] = []
        self._callbacks: deque[Callable[[], None]] = deque()

    @property
    def has_callbacks(self) -> bool:
        return bool(self._callbacks)

    def run(self, work: Callable[[], object], unless: Callable[[], bool] = lambda: False) -> None:
        """Do `work` with the lock, or stop waiting as soon as a holder has made `unless` true."""
        if any(x.live and x.thread == threading.get_ident() for x in self._tickets.copy()):
            raise OpdockError("a sampler or a listener cannot wait for the engine that runs it")

        def wait_and_work() -> None:
            for earlier in self._join(ticket):
                earlier.wait()
                if unless():
                    return
            self._begin(ticket)
            if not unless():
                work()
                self._run_callbacks()

        ticket = _Ticket()
        try:
            ticket.hold(wait_and_work)
        finally:
            self._flush()

    def post(self, callback: Callable[[], None]) -> None:
        """Do something brief with the lock: now, or else as soon as its holder is done.

        A callback that is interrupted is called again, so a second call must do no harm.
        """
        self._callbacks.append(callback)
        self._flush()

    def _flush(self) -> None:
        """Run the callbacks, unless a thread is queued. That one comes here when it leaves."""

        def begin_if_first() -> None:
            if not any(earlier.live for earlier in self._join(ticket)):
                self._begin(ticket)

        while self._callbacks and not any(x.live for x in self._tickets.copy()):
            ticket = _Ticket()
            ticket.hold(begin_if_first)

    def _join(self, ticket: _Ticket) -> list[_Ticket]:
        """Queue a ticket, and give those before it."""
        self._tickets.append(ticket)
        tickets = self._tickets.copy()
        return tickets[: tickets.index(ticket)]

    def _begin(self, holder: _Ticket) -> None:
        del self._tickets[: self._tickets.index(holder)]
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            self._callbacks[0]()
            self._callbacks.popleft()
