"""Measure how much of a decode step is spent outside the device's program, that is, in Python."""

import argparse
import statistics
import time
from collections.abc import Sequence

from opdock import open_device
from opdock.backend import Fence, Finished, Program, Step
from opdock.simulated import Wrapper
from opdock_llm.model import open_runner


class Timed(Wrapper):
    seconds = 0.0

    def launch(self, program: Program, steps: Sequence[Step]) -> Fence:
        began = time.perf_counter()
        program.run().wait()
        self.seconds = time.perf_counter() - began
        return Finished()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=250)
    args = parser.parse_args()
    whole, python = [], []
    with Timed(open_device("cpu")) as device, open_runner(args.model, device) as (runner, _):
        sequence = runner.cache.begin()
        for token in range(args.steps):
            began = time.perf_counter()
            runner.extend(sequence, [token])
            whole.append(time.perf_counter() - began)
            python.append(whole[-1] - device.seconds)
    step_ms, python_ms = (1e3 * statistics.median(seconds) for seconds in (whole, python))
    print(f"median decode step {step_ms:.2f} ms, of which Python {python_ms:.3f} ms")


if __name__ == "__main__":
    main()
