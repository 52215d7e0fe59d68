"""The process in which a device is open. It takes pickled cases and answers each."""

import contextlib
import faulthandler
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from typing import Any

from opdock import OpdockError
from opdock.backend import Device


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
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            case = receive()
            send(case.attempt(device))
            if case.closes:
                return
    device.close()


def _end_with_parent(parent: int) -> None:
    """A worker in a hung case would otherwise hold its device after its parent was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
