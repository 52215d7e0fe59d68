"""Runs in each of the suite's processes, and logs a program's kernels when it first runs."""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from opdock import installed
from opdock.backend import Device, Fence, Program, Step

from . import backends
from .logs import Log


def open_recorded(folder: Path, name: str) -> Device:
    """Open a device. Classes are patched, so that a second handle's programs count too."""
    device = installed().open(name, vet=False)
    log, logged = Log.of(folder, device.info), set[object]()
    owner, attribute = backends.program_maker(device)
    make, compile_steps = getattr(owner, attribute), type(device).compile
    kernels = weakref.WeakKeyDictionary[Program, set[Any]]()

    def make_and_note(*arguments: Any, **options: Any) -> Program:
        program: Program = make(*arguments, **options)
        kernels[program] = backends.kernels_of(arguments)
        return program

    def compile_and_watch(self: Device, steps: Sequence[Step]) -> Program:
        """What a device runs for itself, as in tuning, does not count: nothing judges it."""
        program = compile_steps(self, steps)
        if new := {*kernels.pop(program), *backends.fused(steps)} - logged:
            this = weakref.proxy(program)  # A cycle would look like a leak.

            def run_and_log() -> Fence:
                del this.run
                fence: Fence = this.run()
                log.add(map(str, new - logged))
                logged.update(new)
                return fence

            vars(program)["run"] = run_and_log
        return program

    mock.patch.object(owner, attribute, make_and_note).start()
    mock.patch.object(type(device), "compile", compile_and_watch).start()
    return device
