"""The recurrent ops: `causal_conv1d` and `gated_delta`."""

from opdock.backend import View
from opdock.dtypes import f32
from opdock_vulkan.planning.dispatch import (
    ELEMENT_WORK,
    Kernel,
    Plan,
    Table,
    UnsupportedError,
    ceil_div,
    cut,
    pieces,
    power_of_two,
)

MOST_TAPS = 32
WIDEST_KEY = 256
PASS_TOKENS = 1024

_COLUMNS = 16  # As in gated_delta.comp.


def causal_conv1d(plan: Plan) -> None:
    (states,), (x, weight, slots), (out,) = plan.step.tables, plan.step.inputs, plan.step.outputs
    taps = weight.shape[1]
    if taps > MOST_TAPS:
        raise UnsupportedError(f"its kernel takes up to {MOST_TAPS} taps")
    # A token is deep if its whole window lies within its run, so that it reads no state. With one
    # tap every token is deep, and with fewer tokens than taps none is.
    for deep in [False] * (taps > 1) + [True] * (x.shape[0] >= taps):
        kernel, table = Kernel.of("causal_conv1d", TAPS=taps, DEEP=deep), Table(states, True)
        plan.each(kernel, x.shape, taps, states=table, x=x, weight=weight, slots=slots, result=out)


def gated_delta(plan: Plan) -> None:
    step = plan.step
    (states,), (q, _, v, *_) = step.tables, step.inputs
    (tokens, key_heads, width), (_, heads, value_width) = q.shape, v.shape
    if width > WIDEST_KEY:
        raise UnsupportedError(f"its kernel takes keys of up to {WIDEST_KEY} elements")
    own_rows = 4 if width <= 32 else 16
    threads = _COLUMNS * power_of_two(max(2, ceil_div(width, own_rows)))
    kernel = Kernel.of("gated_delta", THREADS=threads, OWN_ROWS=own_rows)
    names = "q", "k", "v", "decay", "beta", "slots", "result"
    operands = dict(zip(names, (*step.inputs, *step.outputs), strict=True))

    # The workgroups of a run's first token do the whole run, and those of its other tokens nothing.
    # So a pass cannot be shared out among submissions, and must fit in one.
    token_groups, work = heads * ceil_div(value_width, _COLUMNS), threads * own_rows * ELEMENT_WORK
    fitting = plan.abilities.submission_work // (token_groups * work)
    pass_tokens = max(1, min(PASS_TOKENS, fitting))

    # One pass reads the state that the last left while it leaves its own, so there are two.
    carried: list[View] = []
    if tokens > pass_tokens:
        carried = [plan.scratch(f32, heads, width, value_width) for _ in range(2)]
    for some in pieces(tokens, pass_tokens):
        plan.add(
            kernel,
            len(some) * token_groups,
            work,
            states=Table(states, written=True),
            **{name: cut(view, 0, some) for name, view in operands.items()},
            **dict(zip(("before", "after"), carried, strict=False)),
            tokens=len(some),
            heads=heads,
            key_heads=key_heads,
            width=width,
            value_width=value_width,
            interleaved=step.attrs["heads"] == "interleaved",
            continued=some.start > 0,
            continues=some.stop < tokens,
        )
        carried.reverse()
