"""`opdock serve`."""

import ctypes
import os
import sys
from pathlib import Path

from opdock_llm.commands.flags import comma_list, flag, note, switch, with_flags
from opdock_llm.commands.key_flags import KeyFlags
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.reply_flags import LengthFlags, SamplingFlags, TemplateFlags
from opdock_llm.commands.tls_flags import TlsFlags
from opdock_llm.commands.unsupported import MODEL_RULES, SERVER_RULES, check_variables

_NICENESS = {-1: 5, 1: -5, 2: -10, 3: -20}
_MCL_CURRENT = 1


class ServeFlags(KeyFlags, TlsFlags, LengthFlags):
    host: str = flag("--host HOST", "127.0.0.1", env="HOST")
    """The address to listen on."""
    port: int = flag("--port N", 8080, env="PORT", min=0, max=65535)
    """0 takes any free one."""
    alias: str | None = flag("--alias -a NAMES", env="ALIAS")
    """The model's names, as a comma list."""
    cache_prompt: bool = switch("--cache-prompt/--no-cache-prompt", True, env="CACHE_PROMPT")
    """Reuse the state of earlier prompts."""
    chat_page: bool = switch("--webui/--no-webui --ui/--no-ui /--nowebui", True, env="UI WEBUI")
    """Serve the chat page at /."""
    warmup: bool = flag("--warmup/--no-warmup", True)
    """Build the plans for decoding before the first request."""
    prio: int = flag("--prio N", 0, min=-1, max=3)
    """The priority: -1 is low, 3 the highest."""
    mlock: bool = switch("--mlock", False, env="MLOCK")
    """Keep the weights from being swapped."""


@with_flags
def serve(flags: ModelFlags, sampling: SamplingFlags, chat: TemplateFlags, own: ServeFlags) -> None:
    """Serve a model over OpenAI's API. It takes llama-server's usual flags."""
    from opdock_llm import server
    from opdock_llm.model import Model
    from opdock_llm.planning.report import describe_memory

    rules = SERVER_RULES + MODEL_RULES
    if unread := check_variables(serve, rules, model_is_typed=flags.model_is_typed):
        note(f"{', '.join(unread)}: no effect here")
    settings = server.Settings(
        names=comma_list("--alias", own.alias) if own.alias else [_name_of(flags.path)],
        api_keys=own.read(),
        sampling=sampling.read(),
        max_tokens=-1 if own.limit is None else own.limit,
        template_options=(choice := chat.read()).options,
        cache_prompt=own.cache_prompt,
        chat_page=own.chat_page,
    )
    if own.prio:
        _prioritize(own.prio)  # Before any thread starts, so that all of them inherit it.
    tls = own.tls()
    with (
        server.bind(own.host, own.port) as listener,
        server.listen(listener, settings, tls) as http,
        flags.plan() as planned,
    ):
        choice.apply(planned.prompter)
        if planned.prompter.template is None:
            note("the model has no chat template, so chats use ChatML; see --chat-template-file")
        planned.sampling_defaults.under(settings.sampling)  # A damaged value stops the start.
        print(describe_memory(planned.plan), file=sys.stderr)
        with Model(planned) as model:
            if own.mlock:
                _lock_memory()
            if own.warmup:
                model.engine.warm_up()
            server.serve(model, settings, http)


def _name_of(model: str) -> str:
    """The name that clients see, which leaves out the server's folders."""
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
