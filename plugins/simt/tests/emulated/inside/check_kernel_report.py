"""What `kernel_report` counts on its null driver is what a driver is really asked for."""

import sys
from collections import Counter
from pathlib import Path

from cupy.cuda import runtime

from opdock_llm import Model
from opdock_llm.model import PlannedModel
from opdock_testing import generated

PROMPT = 40


def test_the_driver_sees_what_was_counted(gpu, backend, counts, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[5])])
    from benchmarks.kernel_report import gpus, steps

    device, copied, copy = gpu(), Counter(), runtime.memcpyAsync
    hardware, limits = device.runtime.hardware, device.runtime.limits
    sizes = limits.warp, limits.processors, hardware.total_memory
    alike = gpus.Gpu(backend, "emulated", hardware.target.architecture, *sizes)
    counted = steps.count(alike, generated.SMALL, plans=False, prompt=PROMPT)

    def spy(target, source, size, direction, stream):
        copied[direction] += size
        copy(target, source, size, direction, stream)

    def seen():
        directions = runtime.memcpyDeviceToHost, runtime.memcpyHostToDevice
        calls = map(counts, ("kernel runs", "graph launches", "matmuls"))
        return [*calls, *(copied[direction] for direction in directions)]

    monkeypatch.setattr(runtime, "memcpyAsync", spy)
    path = tmp_path / "model.gguf"
    generated.write(path, generated.SMALL, generated.weights(generated.SMALL, "Q4_K_M"))
    with Model(PlannedModel(path, device, vet=False)) as model:
        list(model.engine.submit([1] * PROMPT, max_tokens=2, cache=False))
        tokens = iter(model.engine.submit([1] * PROMPT, max_tokens=2, cache=False))
        for tally in counted.prefill, counted.decode:
            before = seen()
            next(tokens)
            calls = tally.launches.total(), tally.submissions, tally.library_calls
            expected = [*calls, tally.bytes_to_host, tally.bytes_to_device]
            assert [now - x for x, now in zip(before, seen(), strict=True)] == expected
