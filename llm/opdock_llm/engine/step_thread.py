"""The thread that runs an engine's steps while nobody waits for a token."""

import os
import queue
import threading
from collections.abc import Callable

_WATCH_SECONDS = 2.0
"""How often an idle thread calls `watch`."""


class StepThread:
    """Calls `work` each time that it is woken, and `watch` when it has been idle for a while.

    `work` is given a function that says whether the thread has been told to stop.
    """

    def __init__(
        self, work: Callable[[Callable[[], bool]], None], watch: Callable[[], None]
    ) -> None:
        self._work, self._watch, self._stopped = work, watch, False
        self._thread: threading.Thread | None = None
        self._alarms: dict[int, queue.SimpleQueue[None]] = {}
        """One for each process. An `Event` has a lock that an interrupt could leave taken."""

    def wake(self) -> None:
        """The first call in a process starts the thread, so a forked child gets one too."""
        new: queue.SimpleQueue[None] = queue.SimpleQueue()
        if (alarm := self._alarms.setdefault(os.getpid(), new)) is new:
            thread = threading.Thread(
                target=self._loop, args=[alarm], name="opdock engine", daemon=True
            )
            thread.start()
            self._thread = thread
        elif alarm.empty():
            alarm.put(None)

    def stop(self) -> None:
        self._stopped = True
        if alarm := self._alarms.get(os.getpid()):
            alarm.put(None)

    def join(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _loop(self, alarm: queue.SimpleQueue[None]) -> None:
        while not self._stopped:
            self._work(lambda: self._stopped)
            try:
                alarm.get(timeout=_WATCH_SECONDS)
            except queue.Empty:
                self._watch()
