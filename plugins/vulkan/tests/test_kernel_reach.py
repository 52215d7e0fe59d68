"""`benchmarks/kernel_reach`, on the first Vulkan device."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from benchmarks.kernel_reach import calls, command, recording, survey
from benchmarks.kernel_reach.logs import Log

from opdock import Graph, Scheduler, ops
from opdock.dtypes import f32

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "kernel_reach"


def reduction(kind):
    graph = Graph()
    graph.output("y", ops.reduce(kind, graph.input("x", f32, (2, 8))))
    return graph


def test_a_kernel_counts_once_it_has_run(needs_vulkan, tmp_path, monkeypatch, request, capsys):
    monkeypatch.setattr(calls, "graphs", lambda: map(reduction, ops.reduce.kinds))
    request.addfinalizer(mock.patch.stopall)
    device = recording.open_recorded(tmp_path, "vulkan")
    with closing(device), Scheduler(device) as scheduler:
        log = Log.of(tmp_path, device.info)
        plans = [scheduler.compile(reduction(kind)) for kind in ("sum", "max")]
        mock.patch.stopall()
        log.write("planned", survey.planned(device))
        assert not log.read("ran")
        plans[0].run({"x": np.ones((2, 8), np.float32)})
        assert command.main([str(tmp_path)]) == 1
        assert capsys.readouterr().out.endswith("\n  never ran: reduce(MAXIMUM=True)\n")
        plans[1].run({"x": np.ones((2, 8), np.float32)})
        assert command.main([str(tmp_path)]) == 0


@pytest.mark.slow
def test_runs_of_the_suite_add_up(needs_vulkan, tmp_path):
    def missing_after(op):
        options = f"--op {op} --layer claims --profile quick --seed 0 --timeout 300 -j 2".split()
        arguments = [sys.executable, SCRIPT, tmp_path, "vulkan", *options]
        done = subprocess.run(arguments, capture_output=True, text=True)
        assert done.returncode == 1, done.stderr
        assert "passed (a partial run)" in done.stdout
        return {name for name in ("where", "rope") if f"never ran: {name}()" in done.stdout}

    assert missing_after("where") == {"rope"}
    assert not missing_after("rope")
