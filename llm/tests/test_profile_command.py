import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from opdock import Graph, InputError, Profile, Scheduler, Weight, cli, dtypes, open_device, ops
from opdock.backend import Declined
from opdock.simulated import Wrapper
from opdock_llm.measuring import profile_tables, profiling, roofline
from opdock_llm.measuring.phases import Phases
from opdock_llm.model import PlannedModel, open_runner
from opdock_testing import FAMILIES, write_model

pytestmark = [
    pytest.mark.usefixtures("needs_cpu"),
    pytest.mark.filterwarnings("ignore::opdock.FallbackWarning"),
]


@pytest.fixture(autouse=True)
def _small_probes(monkeypatch):
    monkeypatch.setattr(roofline, "_STREAMED_SIDES", (64, 128))
    monkeypatch.setattr(roofline, "_MATMUL_SIDES", (64, 128))


@pytest.fixture
def profile(capsys):
    """Runs the command in this process, which is far quicker than starting one."""

    def run(*words):
        command = cli.application().commands["profile"]
        command.invoke(command.make_context("profile", ["-t", "1", *map(str, words)]))
        return capsys.readouterr().out

    return run


def test_a_device_with_fixed_shapes_has_room_in_its_one_segment(tiny_llama):
    class Fixed(Wrapper):
        @property
        def info(self):
            return replace(super().info, batch_sizes=(1, 8))

    with (
        Fixed(open_device("cpu+capped=8")) as device,
        open_runner(tiny_llama(), device) as (runner, _),
    ):
        assert len(Phases(runner, prompt=8, gen=1, depth=0, parallel=2).run()) == 2


def test_the_tables_and_the_trace_hold_the_same_spans(profile, tiny_llama, tmp_path):
    trace = tmp_path / "new" / "trace.json"
    work = "--prompt", 8, "--gen", 3, "--depth", 4
    found = json.loads(profile(tiny_llama(), "-dev", "cpu", *work, "--json", "--trace", trace))
    (device,) = found["devices"]
    assert (device["name"], device["stepwise"], device["limits"]["probed"]) == ("cpu", False, True)
    counts = Counter()
    for phase in found["phases"].values():
        counts.update({row["name"]: row["count"] for row in phase["ops"]})
        layers = [row["name"] for row in phase["layers"]]
        assert layers == ["embedding", "layer 0", "layer 1", "head", "other"]
        for table in phase["ops"], phase["layers"]:
            assert sum(row["seconds"] for row in table) == pytest.approx(phase["span_seconds"])
        parts = sum(phase[f"{part}_seconds"] for part in ("span", "launch", "host"))
        assert parts == pytest.approx(phase["wall_seconds"])
        assert not phase["missing_kernels"]
    events = json.loads(trace.read_text())["traceEvents"]
    assert Counter(x["name"] for x in events if x["ph"] == "X") == counts
    assert {x["name"] for x in events if x["ph"] == "B"} == {"prefill", "decode", "run", "launch"}
    (attention,) = (row for row in found["phases"]["decode"]["ops"] if row["name"] == "attention")
    assert (attention["count"], attention["flops"]) == (2 * 3, 2 * 4 * 64 * (5 + 6 + 7))


def test_decomposed_ops_are_ranked(profile, tiny_llama):
    shown = profile(tiny_llama(), "-dev", "cpu+minimal", "--prompt", 0, "--gen", 1)
    rows = shown.partition("missing kernels in decode\n")[2].splitlines()
    assert {row.split()[7] for row in rows} == {"attention", "glu", "rms_norm", "rope"}
    assert all("is decomposed on cpu+minimal: it has only primitives" in row for row in rows)
    lost = [float(row.split()[0].replace(",", "")) for row in rows]
    assert lost == sorted(lost, reverse=True)
    assert "prefill" not in shown
    assert "one at a time" not in shown


class Npu(Wrapper):
    """It has only the matmuls of the tiny model's FFN, and no timing of its own."""

    @property
    def info(self):
        return replace(super().info, name="npu", kind="software", accelerator=True)

    def supports(self, step):
        if step.op is ops.matmul and 96 in step.inputs[1].shape:
            return super().supports(step)
        return Declined("it is not one of its shapes")

    def compile_timed(self, steps):
        return None


def test_every_transfer_beside_an_accelerator_is_put_down_to_a_kernel(tiny_llama):
    with Npu(open_device("cpu", threads=1)) as npu, PlannedModel(tiny_llama(), npu) as planned:
        findings, _ = profiling.measure(planned, prompt=4, gen=1, depth=0, parallel=1)
    described = [(x.name, x.stepwise, x.limits.probed) for x in findings.devices]
    assert described == [("npu", True, False), ("cpu", False, True)]
    for phase in findings.phases.values():
        transfers = sum(row.count for row in phase.ops if row.name == "transfer")
        assert transfers == sum(row.transfers for row in phase.missing_kernels) > 0
        assert {"attention", "glu", "matmul"} <= {row.op for row in phase.missing_kernels}
    assert "one at a time" in "\n".join(profile_tables.lines(findings))


class NoMatmul(Npu):
    def supports(self, step):
        return Declined("none") if step.op is ops.matmul else self.inner.supports(step)


def test_a_device_without_a_matmul_still_has_a_bandwidth():
    with NoMatmul(open_device("cpu", threads=1)) as device:
        limits = roofline.measure(device, [])
    assert (limits.bandwidth > 0, limits.flop_rate, limits.probed) == (True, 0, False)
    assert limits.least_seconds(10**9, 1) == 1 / limits.bandwidth


def test_the_limits_are_probed_in_a_type_that_has_no_encoder(monkeypatch):
    monkeypatch.setattr(roofline, "_MATMUL_SIDES", (256,))
    graph, dtype = Graph(), dtypes.named("q4_k")
    weight = Weight.from_bytes("w", dtype, (1, 256), np.zeros(dtype.block_bytes, np.uint8))
    graph.output("y", ops.matmul(graph.constant(np.ones((1, 256))), graph.tensor(weight)))
    with open_device("cpu", threads=1) as device:
        with Scheduler(device) as scheduler, Profile(scheduler) as profile:
            scheduler.compile(graph).run()
        limits = roofline.measure(device, [span for span in profile.spans if span.calls])
    assert (limits.probed, limits.weight_type) == (True, "q4_k")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_names_its_layers(family, tmp_path):
    with open_runner(write_model(family, tmp_path), "cpu", threads=1) as (runner, _):
        with Profile(runner.scheduler) as profile:
            runner.extend(runner.cache.begin(), [1, 2, 3])
        layers = [f"layer {at}" for at in range(runner.architecture.layer_count)]
    scopes = [span.scope for span in profile.spans if span.scope]
    assert list(dict.fromkeys(scopes)) == ["embedding", *layers, "head"]
    mixers = (x for x in profile.spans if any(call.op.writes_tables for call in x.calls))
    assert all(span.scope in layers for span in mixers)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--trace", "."], "cannot write .: it is a folder"),
        (["--trace", f"{__file__}/trace.json"], "is a file"),
        (["--prompt", 0, "--gen", 0], "nothing to measure"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_opened(profile, words, message):
    with pytest.raises(InputError, match=message):
        profile("./no-such-model.gguf", *words)
