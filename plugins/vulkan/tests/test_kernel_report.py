"""benchmarks/kernel_report, against a real driver and a real compiler."""

from collections import Counter
from contextlib import contextmanager

import pytest
from benchmarks.kernel_report import kernels, steps, tools
from benchmarks.kernel_report.gpus import GPUS

from opdock_llm import Model
from opdock_llm.model import PlannedModel
from opdock_testing import generated

pytestmark = pytest.mark.slow
RADEON, PROMPT = GPUS[-1], 40


def test_the_driver_sees_what_was_counted(open_vulkan, driver, monkeypatch, tmp_path):
    from opdock_vulkan.buffers import Store
    from opdock_vulkan.context import Context

    # Both drivers lack cooperative matrices, and have the same units and watchdog.
    work = RADEON.processors * 500_000_000
    device = open_vulkan("float16", compute_units=RADEON.processors, submission_work=work)
    counted = steps.count(RADEON, generated.SMALL, plans=False, prompt=PROMPT)
    recorded, seen = {}, Counter()
    recording, submit, read_into = Context.recording, Context.submit, Store.read_into

    def note_recording(context):
        with recording(context) as commands:
            driver.calls.clear()
            yield commands
            recorded[commands] = driver.calls.count("vkCmdDispatch")

    def note_submission(context, commands):
        seen.update(launches=recorded[commands])
        return submit(context, commands)

    def note_read(store, region, offset, data):
        seen.update(bytes_to_host=data.size)
        read_into(store, region, offset, data)

    monkeypatch.setattr(Context, "recording", contextmanager(note_recording))
    monkeypatch.setattr(Context, "submit", note_submission)
    monkeypatch.setattr(Store, "read_into", note_read)
    path = tmp_path / "model.gguf"
    generated.write(path, generated.SMALL, generated.weights(generated.SMALL, "Q4_K_M"))
    with Model(PlannedModel(path, device, vet=False)) as model:
        list(model.engine.submit([1] * PROMPT, max_tokens=2, cache=False))
        tokens = iter(model.engine.submit([1] * PROMPT, max_tokens=2, cache=False))
        for tally in counted.prefill, counted.decode:
            seen.clear()
            driver.calls.clear()
            next(tokens)
            assert seen == {
                "launches": tally.launches.total(),
                "bytes_to_host": tally.bytes_to_host,
            }
            assert driver.calls.count("vkQueueSubmit") == tally.submissions


def test_radv_gives_the_figures_of_each_decoding_kernel(needs_vulkan, lacking):
    try:
        tools.radv()
    except tools.MissingToolError as error:
        lacking(str(error))
    found = kernels.inspect(RADEON, steps.count(RADEON, generated.SMALL, plans=False), set())
    assert all(x["registers"] for x in found.values() if x["decode_launches"])
    assert {x.get("type") for x in found.values()} >= set(steps.PURE_TYPES)
