"""Checks of programs of any op: runs that nothing waits for, and programs that were stored."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from opdock import DeviceTimeoutError
from opdock.backend import Device, Program, Step
from opdock.simulated import Wrapper
from opdock_conformance import handles
from opdock_conformance.accelerators.menus import any_strategy
from opdock_conformance.audit import Audited
from opdock_conformance.calls import Call, CallRunner
from opdock_conformance.cases import Case, NotRunError, Outcome, Subject, ViolationError, blame
from opdock_conformance.combinations.decoys import twins
from opdock_conformance.drawing import Drawer


@dataclass(frozen=True)
class Queued(Case):
    """Runs keep their order, and a wait for the last covers them all.

    The dialogue checks that with integer steps, which an accelerator need not have.
    """

    call: Call

    def check(self, device: Device) -> Outcome:
        first = self.call
        if first.op.writes_tables or {*first.outputs} & {*first.flat().values()}:
            raise NotRunError("empty")  # What it leaves would depend on the runs before it.
        apart, rival = twins([first])[0], replace(twins([first])[0], outputs=first.outputs)
        with CallRunner(recorder := _Recording(device), Audited) as runner:
            programs = {}
            for call in apart, rival, first:
                outcome = runner.judge(call, runner.run(call))
                programs[call] = recorder.programs[-1]
            if len(recorder.programs) > len(programs):
                raise NotRunError("empty")
            for order in (apart, first, rival), (rival, rival, first, apart):
                for call in programs:
                    runner.write(call)
                with blame("the runs"):
                    last = [programs[call].run() for call in order][-1]
                    with suppress(DeviceTimeoutError):
                        last.wait(0)
                    last.wait()
                try:
                    for call in apart, next(x for x in reversed(order) if x is not apart):
                        runner.judge(call, runner.results(call))
                except ViolationError as violation:
                    violation.add(f"after {len(order)} runs, and a wait for the last alone")
                    raise
        return outcome

    def __str__(self) -> str:
        return f"three programs, of which two have one output, each of {self.call}"


class _Recording(Wrapper):
    def __init__(self, inner: Device) -> None:
        super().__init__(inner)
        self.programs: list[Program] = []

    def compile(self, steps: Sequence[Step]) -> Program:
        self.programs.append(self.inner.compile(steps))
        return self.programs[-1]


@dataclass(frozen=True)
class Stored(Case):
    """A program that was serialized must work on other buffers, which hold other values."""

    call: Call

    def check(self, device: Device) -> Outcome:
        if device.interface < (1, 1) or type(device).deserialize is Device.deserialize:
            raise NotRunError("declined")
        with CallRunner(recorder := _Recording(device)) as earlier:
            earlier.compile(twins([self.call])[0])
            with blame("`serialize`"):
                stored = [program.serialize() for program in recorder.programs]
            if not all(isinstance(data, bytes | None) for data in stored):
                raise ViolationError(f"`serialize` gave {stored!r:.80}, not bytes or None")
            if all(data is None for data in stored):
                raise NotRunError("declined")
            with CallRunner(_Loading(handles.second(device) or device, stored)) as runner:
                try:
                    return runner.judge(self.call, runner.run(self.call))
                except ViolationError as violation:
                    self.call.check(device)  # If it is wrong when it is compiled, say just that.
                    violation.add("in a program from `deserialize`, which is right from `compile`")
                    raise

    def __str__(self) -> str:
        return f"a stored program of {self.call}"


class _Loading(Wrapper):
    def __init__(self, inner: Device, stored: Sequence[bytes | None]) -> None:
        super().__init__(inner)
        self._stored = iter(stored)

    def compile(self, steps: Sequence[Step]) -> Program:
        if (data := next(self._stored)) is None:
            return self.inner.compile(steps)
        with blame("`deserialize`"):
            return self.inner.deserialize(steps, data)


def _call(d: Drawer) -> Call:
    return any_strategy(d).any_call(d)


QUEUED = Subject("protocol", "queued runs", lambda d: Queued(_call(d)), 0.2, cost=4)
STORED = Subject("claims", "stored programs", lambda d: Stored(_call(d)), 1, native_only=True)
