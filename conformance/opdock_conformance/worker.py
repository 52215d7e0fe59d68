"""The process in which a device is open. It takes pickled cases and answers each."""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
from pathlib import Path

from opdock import OpdockError
from opdock.backend import Device
from opdock_conformance.cases import Case, Outcome
from opdock_conformance.layers.limits import counting


def _healthy(device: Device) -> bool:
    return isinstance(counting(8).attempt(device), Outcome)


def main(trace: Path) -> None:
    # Whatever a backend prints or reads must not mix with the cases and the answers.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    stack = trace.open("w")
    faulthandler.enable(stack)

    def send(answer: object) -> None:
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()

    def receive() -> object:
        request, seconds = pickle.load(requests)
        faulthandler.dump_traceback_later(seconds, file=stack, exit=True)
        return request

    opener = receive()
    assert callable(opener)
    try:
        device: Device = opener()
    except OpdockError as error:
        send(error)
        return
    with device, contextlib.suppress(EOFError, BrokenPipeError):
        send(device.info)
        worked = False
        while isinstance(case := receive(), Case):
            answer = case.attempt(device)
            if isinstance(answer, Outcome):
                worked = True
            elif worked and not answer.lost:
                answer.lost = not _healthy(device)  # A sticky error would fail every later case.
            send(answer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
