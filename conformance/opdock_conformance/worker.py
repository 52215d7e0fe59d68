"""The process in which a device is open. It takes pickled cases and answers each."""

import contextlib
import faulthandler
import gc
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from typing import Any

from opdock import OpdockError
from opdock.backend import Device
from opdock_conformance import handles

_OBJECTS_BETWEEN_COLLECTIONS = 5000
"""At Python's default, collecting garbage takes a tenth of a run."""


def main(trace: Path) -> None:
    # Whatever a backend prints or reads must not mix with the cases and the answers.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    stack = trace.open("w")
    faulthandler.enable(stack)
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()

    def send(answer: object) -> None:
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()

    def receive() -> Any:
        request, seconds = pickle.load(requests)
        faulthandler.dump_traceback_later(seconds, file=stack, exit=True)
        return request

    try:
        device: Device = receive()()
    except OpdockError as error:
        send(error)
        return
    send(device.info)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            case = receive()
            if case.closes:
                handles.close_second(device)
            send(case.attempt(device))
            if case.closes:
                return
    handles.close_second(device)
    device.close()


def _end_with_parent(parent: int) -> None:
    """A worker in a hung case would otherwise hold its device after its parent was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
