"""Runs the protocol's integer steps for an accelerator that declines them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from opdock.backend import Bytes, CallList, Declined, Device, Fence, Program, Step, Supported, View
from opdock.simulated import Wrapper
from opdock_conformance.audit import declines


def assisted(device: Device, steps: Iterable[Step]) -> Device:
    """A device that runs these mandatory steps, so that its buffers can be checked as any are."""
    needs_help = device.info.accelerator and any(declines(device, step) for step in steps)
    return _Assisted(device) if needs_help else device


class _Assisted(Wrapper):
    """The host runs each program that has a declined step, through `read` and `write`."""

    def supports(self, step: Step) -> Supported:
        answer = super().supports(step)
        return Supported() if isinstance(answer, Declined) else answer

    def compile(self, steps: Sequence[Step]) -> Program:
        if not any(declines(self.inner, step) for step in steps):
            return super().compile(steps)
        return CallList(partial(_on_the_host, step) for step in steps)

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        """The host may run the next program, so this one must be over."""
        (fence := program.run()).wait()
        return fence


def _on_the_host(step: Step) -> None:
    def own_bytes(view: View) -> tuple[View, Bytes]:
        return replace(view, offset=0), view.buffer.read(view.offset, view.end - view.offset)

    operands = [view.load(data) for view, data in map(own_bytes, step.inputs)]
    for out, values in zip(step.outputs, step.op.evaluate(operands, step.attrs), strict=True):
        view, data = own_bytes(out)
        view.store(data, values)
        out.buffer.write(out.offset, data)
