"""The device: what it says of itself, which steps it takes, and how it makes programs of them."""

from collections.abc import Sequence

import onnxruntime

from opdock import dtypes
from opdock.backend import (
    Approximation,
    Buffer,
    CallList,
    Declined,
    Device,
    DeviceInfo,
    NumpyBuffer,
    Precision,
    Program,
    Purpose,
    Step,
    Supported,
    dataflows,
    host_memory,
)
from opdock_onnxruntime.footprint import footprint
from opdock_onnxruntime.lowering import LOWERINGS, to_onnx
from opdock_onnxruntime.session import Session

SIGMOID = Precision(approximations=(Approximation("sigmoid", absolute=2.0**-22),))
"""ONNX Runtime's sigmoid is a ratio of polynomials plus a half, so its error does not shrink with
its value. The README has the measured errors of this and the other functions."""


class OrtDevice(Device):
    def __init__(self, threads: int | None) -> None:
        self._threads = threads

    @property
    def info(self) -> DeviceInfo:
        total, free = host_memory()
        return DeviceInfo(
            name="onnxruntime",
            description="ONNX Runtime's CPU execution provider",
            driver=f"ONNX Runtime {onnxruntime.__version__}",
            kind="software",  # A software device is never the default.
            total_memory=total,
            free_memory=free,
            shares_host_memory=True,
            max_buffer=total,
            alignment=64,
            batch_sizes=(1, 32),
        )

    def allocate(self, size: int, purpose: Purpose) -> Buffer:
        return NumpyBuffer(size)

    def supports(self, step: Step) -> Supported | Declined:
        if step.op.name not in LOWERINGS:
            return Declined("it has no ONNX form of this op")
        if step.op.name == "attention" and len(step.inputs) > 3:
            return Declined("its attention has no sinks")
        for view in step.views:
            if view.dtype not in (dtypes.f32, dtypes.f16, dtypes.i32):
                return Declined(f"it has no {view.dtype}")
            if 0 in view.shape and not step.op.primitive:
                return Declined("an operand is empty")
        if step.attrs.get("kind") in ("sigmoid", "silu"):
            return Supported(precision=SIGMOID)
        return Supported()

    def program_memory(self, steps: Sequence[Step]) -> int:
        return sum(map(footprint, dataflows(steps)))

    def compile(self, steps: Sequence[Step]) -> Program:
        flows = dataflows(steps)
        return Sessions([Session(x, to_onnx(x), self._threads, optimize=True) for x in flows])

    def deserialize(self, steps: Sequence[Step], data: bytes) -> Program:
        (flow,) = dataflows(steps)
        return Sessions([Session(flow, data, self._threads, optimize=False)])


class Sessions(CallList):
    """A session for each graph of a program. A plan's program is one graph."""

    def __init__(self, sessions: list[Session]) -> None:
        super().__init__(session.run for session in sessions)
        self._sessions = sessions

    def memory_used(self) -> int:
        return sum(footprint(session.flow) for session in self._sessions)

    def serialize(self) -> bytes | None:
        return self._sessions[0].model if len(self._sessions) == 1 else None

    def close(self) -> None:
        super().close()
        self._sessions.clear()
