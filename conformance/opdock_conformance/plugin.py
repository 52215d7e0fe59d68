"""The plugin's entry point, and the `conform` command."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated

import typer

from opdock import hookimpl, open_device, ops


class Profile(StrEnum):
    QUICK = "quick"
    STANDARD = "standard"
    DEEP = "deep"


def conform(
    devices: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DEVICE]...", help="By default, the best GPU or else the CPU."),
    ] = None,
    profile: Annotated[Profile, typer.Option(help="How many cases to draw.")] = Profile.STANDARD,
    op: Annotated[list[str] | None, typer.Option(help="Check only this op. May repeat.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Repeat an earlier run's cases.")] = None,
) -> None:
    """Check that devices compute what the reference does."""
    chosen = [ops.named(name) for name in op or ()] or list(ops.ALL)
    names: list[str | None] = [name for listed in devices or () for name in listed.split(",")]
    seed = random.randrange(10**6) if seed is None else seed
    with ExitStack() as stack:
        opened = [stack.enter_context(open_device(name)) for name in names or [None]]

        # Hypothesis is slow to import, and every other command would wait for it.
        from opdock_conformance import strategies, terminal

        subjects = [subject for subject in strategies.SUBJECTS if subject.op in chosen]
        verdicts = [terminal.conform(device, subjects, profile.value, seed) for device in opened]
    raise typer.Exit(0 if all(verdicts) else 1)


@hookimpl
def opdock_commands() -> list[Callable[..., None]]:
    return [conform]
