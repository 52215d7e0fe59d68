"""An estimate of a program's memory. ONNX Runtime allocates that itself, and does not report it."""

import math

from opdock.backend import Dataflow, Step, View

_SESSION_BYTES, _OPERAND_BYTES = 256 << 10, 32 << 10
"""What a session holds for itself, and for the nodes of one operand, with room to spare."""
_COPIES = 4
"""How many tensors of an operand's size may be alive within one step."""


def footprint(flow: Dataflow) -> int:
    """Its graph, the results that wait to be stored, and the temporaries of its largest step."""
    operands = sum(len(step.views) for step in flow)
    waiting = sum(
        _f32_bytes(view)
        for step in flow
        for view in (step.inputs if step.op.writes_tables else step.outputs)
        if any(flow.value(target).live_out for target in step.writes)
    )
    largest = max((_temporaries(flow, step) for step in flow), default=0)
    return _SESSION_BYTES + _OPERAND_BYTES * operands + waiting + largest


def _temporaries(flow: Dataflow, step: Step) -> int:
    def in_place(view: View) -> bool:
        value = flow.value(view)
        return value.constant and view == value.whole and view.dtype.block_bytes == 4

    total = sum(_f32_bytes(x) for x in (*step.inputs, *step.outputs) if not in_place(x))
    if step.op.name == "attention":  # The longest sequence has its keys, values and scores.
        q, pages, _ = step.inputs
        rows = (table[0].shape[1:] for table in step.tables)
        cell = sum(map(math.prod, (*rows, q.shape[:2])))
        total += 4 * cell * pages.shape[1] * step.attrs["page_size"]
    return _COPIES * total


def _f32_bytes(view: View) -> int:
    return 4 * math.prod(view.shape)
