"""A part of a program as a graph of its own, for a device that compiles graphs whole."""

from dataclasses import replace

from opdock.backend import Dataflow


def subgraph(program: Dataflow, span: range) -> Dataflow:
    """Some consecutive steps. Only the values that are needed after them outlive them."""
    if len(span) == len(program):
        return program
    steps = program[span.start : span.stop]
    earlier, later = (
        {program.value(view) for step in others for view in step.views}
        for others in (program[: span.start], program[span.stop :])
    )
    written = {program.value(view) for step in steps for view in step.writes}
    views = [(view, program.value(view)) for step in steps for view in step.views]
    narrowed = {
        value: replace(
            value,
            live_in=value.live_in or value in earlier,
            live_out=value in written and (value.live_out or value in later),
        )
        for _, value in views
    }
    return Dataflow(steps, ((view, narrowed[value]) for view, value in views))
