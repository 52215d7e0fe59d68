"""Runs one graph's ONNX model on the memory of its values.

A model's names say all that binding it takes, so a stored one needs nothing beside it. They are
JSON: `[value, offset, *shape]` for an input's place in memory, and `[step, index]` for an output.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime

from opdock import DeviceError
from opdock.backend import Array, Dataflow, NumpyBuffer, View

_THREADED_BYTES = 1 << 20
"""Each session has its own threads, which are not worth starting for less data than this."""
_FATAL = 4


class Session:
    def __init__(
        self, flow: Dataflow, model: bytes, threads: int | None, *, optimize: bool
    ) -> None:
        self.flow, self.model = flow, model
        """The optimized model. It is empty if the graph has nothing to store."""
        if not model:
            return
        values = [value.whole for value in flow.values]
        if sum(whole.end - whole.offset for whole in values) < _THREADED_BYTES:
            threads = 1
        try:
            self._session, self.model = _load(model, threads, optimize)
        except Exception as error:  # Its exceptions have no base class of their own.
            raise DeviceError(f"ONNX Runtime refused a model: {error}") from error
        self._inputs = {x.name: _memory(values, x.name) for x in self._session.get_inputs()}
        self._stores = list(_stores(flow, [x.name for x in self._session.get_outputs()]))

    def run(self) -> None:
        """Nothing is stored until all is read, so a value may lie on another's bytes."""
        if self.model:
            results = iter(self._session.run(None, self._inputs))
            for store in self._stores:
                store(results)


def _load(
    model: bytes, threads: int | None, optimize: bool
) -> tuple[onnxruntime.InferenceSession, bytes]:
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = _FATAL  # Errors are raised too.
    options.enable_cpu_mem_arena = False  # An arena would keep each session's peak for good.
    # An idle session's threads must not spin while another session runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    start = partial(onnxruntime.InferenceSession, model, options, ["CPUExecutionProvider"])
    if not optimize:
        options.graph_optimization_level = levels.ORT_DISABLE_ALL
        return start(), model
    # The higher levels swap in kernels with other numerics than those that the device declares.
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder, "optimized.onnx"))
        return start(), path.read_bytes()


def _memory(values: Sequence[View], name: str) -> Array:
    """An input's memory. It is contiguous, so ONNX Runtime reads it where it lies."""
    number, offset, *shape = json.loads(name)
    whole = values[number]
    return NumpyBuffer.array(View.dense(whole.buffer, whole.offset + offset, whole.dtype, shape))


def _stores(flow: Dataflow, names: Sequence[str]) -> Iterator[Callable[[Iterator[Array]], None]]:
    """In the order of the steps, functions that each take the next results and store them."""
    for at, index in map(json.loads, names):
        step = flow[at]
        of_table = 2 * step.op.writes_tables  # Its ids and its rows come first.
        if index >= of_table:
            yield partial(_assign, NumpyBuffer.array(step.outputs[index - of_table]))
        elif index == 0:
            segments = [NumpyBuffer.array(x) for x in step.tables[0] if x.shape[0]]
            yield partial(_scatter, segments)


def _assign(target: Array, results: Iterator[Array]) -> None:
    target[...] = next(results)


def _scatter(segments: Sequence[Array], results: Iterator[Array]) -> None:
    ids, rows = next(results), next(results)
    for segment in segments:
        chosen = np.flatnonzero((ids >= 0) & (ids < len(segment)))
        segment[ids[chosen]] = rows[chosen]
        ids = ids - len(segment)
