"""`opdock serve`."""

import ctypes
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from opdock_llm.commands.groups import comma_list, note, with_groups
from opdock_llm.commands.key_flags import KeyFlags
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.moot import MootFlags
from opdock_llm.commands.reply_flags import SamplingFlags, TemplateFlags
from opdock_llm.commands.unsupported import MODEL_RULES, SERVER_RULES, check_variables
from opdock_llm.commands.variables import switch

_NICENESS = {-1: 5, 1: -5, 2: -10, 3: -20}
_MCL_CURRENT = 1


@with_groups
def serve(
    flags: ModelFlags,
    sampling: SamplingFlags,
    template: TemplateFlags,
    keys: KeyFlags,
    _moot: MootFlags,
    host: Annotated[
        str, Option(envvar="LLAMA_ARG_HOST", metavar="HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int,
        Option(
            envvar="LLAMA_ARG_PORT", metavar="N", min=0, max=65535, help="0 takes any free one."
        ),
    ] = 8080,
    alias: Annotated[
        str | None,
        Option(
            "--alias",
            "-a",
            envvar="LLAMA_ARG_ALIAS",
            metavar="NAMES",
            help="The model's names, as a comma list.",
        ),
    ] = None,
    cache_prompt: Annotated[
        bool,
        switch(
            "--cache-prompt/--no-cache-prompt",
            envvar="LLAMA_ARG_CACHE_PROMPT",
            help="Reuse the state of earlier prompts.",
        ),
    ] = True,
    warmup: Annotated[bool, Option(help="Build the plans for decoding before listening.")] = True,
    prio: Annotated[
        int, Option(metavar="N", min=-1, max=3, help="The priority: -1 is low, 3 the highest.")
    ] = 0,
    mlock: Annotated[
        bool,
        switch("--mlock", envvar="LLAMA_ARG_MLOCK", help="Keep the weights from being swapped."),
    ] = False,
) -> None:
    """Serve a model over OpenAI's API. It takes llama-server's usual flags."""
    from opdock_llm import server
    from opdock_llm.chat.template import CHATML
    from opdock_llm.model import Model
    from opdock_llm.planning.report import describe_memory

    if unread := check_variables(serve, SERVER_RULES + MODEL_RULES):
        note(f"{', '.join(unread)}: no effect here")
    names = comma_list("--alias", alias) if alias else [_name_of(flags.path)]
    api_keys, given, choice = keys.read(), sampling.read(), template.read()
    if prio:
        _prioritize(prio)  # Before any thread starts, so that all of them inherit it.
    with server.bind(host, port) as listener, flags.plan() as planned:
        choice.apply(planned.prompter)
        if planned.prompter.template is None:
            note("the model has no chat template, so chats use ChatML; see --chat-template-file")
            replace(choice, source=CHATML).apply(planned.prompter)
        settings = server.Settings(
            names=names,
            sampling=planned.sampling_defaults.under(**given),
            api_keys=api_keys,
            cache_prompt=cache_prompt,
        )
        print(describe_memory(planned.plan), file=sys.stderr)
        with Model(planned) as model:
            if mlock:
                _lock_memory()
            if warmup:
                model.engine.warm_up()
            server.serve(model, settings, listener)


def _name_of(model: str) -> str:
    """A client has no business with the server's folders."""
    return Path(model).absolute().name if Path(model).exists() else model


def _prioritize(level: int) -> None:
    try:
        os.setpriority(os.PRIO_PROCESS, 0, _NICENESS[level])
    except (AttributeError, OSError) as error:
        note(f"--prio: no effect, as the system does not allow it: {error}")


def _lock_memory() -> None:
    if os.name != "posix":
        note("--mlock: no effect on this system")
    elif ctypes.CDLL(None, use_errno=True).mlockall(_MCL_CURRENT):
        cause = os.strerror(ctypes.get_errno())
        note(f"--mlock: no effect, as the system does not allow it: {cause}; see `ulimit -l`")
