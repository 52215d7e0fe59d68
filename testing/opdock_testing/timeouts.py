"""A device for tests of waiting."""

from collections.abc import Sequence

from opdock import DeviceTimeoutError
from opdock.backend import Fence, Program, Step
from opdock.simulated import Wrapper


class Slow(Wrapper, Fence):
    """Its runs outlast any timeout."""

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        program.run()
        return self

    def wait(self, timeout: float | None = None) -> None:
        if timeout is not None:
            raise DeviceTimeoutError("not yet")
