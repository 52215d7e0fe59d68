"""The plugin's entry point."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from opdock import hookimpl

if TYPE_CHECKING:
    from opdock_conformance.real_models.runtime import ModelOpener
    from opdock_llm.modeling.architecture import Architecture


@hookimpl
def opdock_commands() -> list[Callable[..., None]]:
    from opdock_llm.commands import COMMANDS

    return list(COMMANDS)


@hookimpl
def opdock_architectures() -> list[type[Architecture]]:
    from opdock_llm.architectures import families

    return families()


@hookimpl
def opdock_model_openers() -> list[ModelOpener]:
    from opdock_llm.commands.conforming import open_for_conform

    return [open_for_conform]
