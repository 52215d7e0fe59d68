"""The plugin's entry point."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from opdock import hookimpl

if TYPE_CHECKING:
    from opdock_llm.modeling.architecture import Architecture


@hookimpl
def opdock_commands() -> list[Callable[..., None]]:
    from opdock_llm.commands import COMMANDS

    return list(COMMANDS)


@hookimpl
def opdock_architectures() -> list[type[Architecture]]:
    from opdock_llm.architectures import families

    return families()
