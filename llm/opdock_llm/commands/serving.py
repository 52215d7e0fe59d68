"""`opdock serve`."""

import ctypes
import os
import sys
from dataclasses import replace
from pathlib import Path

from typer import Context

from opdock import InputError
from opdock_llm.commands.flags import comma_list, flag, note, switch, with_flags
from opdock_llm.commands.key_flags import KeyFlags
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.refused_flags import RefusedFlags
from opdock_llm.commands.reply_flags import LengthFlags, SamplingFlags, TemplateFlags
from opdock_llm.commands.router_flags import RouterFlags
from opdock_llm.commands.tls_flags import TlsFlags
from opdock_llm.commands.unsupported import MODEL_RULES, SERVER_RULES, check_variables

_NICENESS = {-1: 5, 1: -5, 2: -10, 3: -20}
_MCL_CURRENT = 1


class ServeFlags(RefusedFlags, RouterFlags, KeyFlags, TlsFlags, LengthFlags):
    host: str = flag("--host HOST", "127.0.0.1", env="HOST")
    """The address to listen on."""
    port: int = flag("--port N", 8080, env="PORT", min=0, max=65535)
    """0 takes any free one."""
    alias: str | None = flag("--alias -a NAMES", env="ALIAS")
    """The model's names, as a comma list."""
    cache_prompt: bool = switch("--cache-prompt/--no-cache-prompt", True, env="CACHE_PROMPT")
    """Reuse the state of earlier prompts."""
    cache_reuse: int = flag("--cache-reuse N", 0, env="CACHE_REUSE", min=0)
    """After an edit in a prompt, reuse cached runs of this many tokens. That is approximate."""
    chat_page: bool = switch("--webui/--no-webui --ui/--no-ui /--nowebui", True, env="UI WEBUI")
    """Serve the chat page at /."""
    slots: bool = switch("--slots/--no-slots", True, env="ENDPOINT_SLOTS")
    """Show the requests that are running at /slots."""
    warmup: bool = flag("--warmup/--no-warmup", True)
    """Build the plans for decoding before the first request."""
    prio: int = flag("--prio N", 0, min=-1, max=3)
    """The priority: -1 is low, 3 the highest."""
    tags: str | None = flag("--tags NAMES", env="TAGS")
    """A comma list, which a router's /models shows."""
    mlock: bool = switch("--mlock", False, env="MLOCK")
    """Keep the weights from being swapped."""


@with_flags
def serve(
    flags: ModelFlags,
    sampling: SamplingFlags,
    chat: TemplateFlags,
    own: ServeFlags,
    *,
    invocation: Context | None = None,
) -> None:
    """Serve a model, or many, over OpenAI's API. It takes llama-server's usual flags."""
    is_router = bool(own.models_dir or own.models_preset) and not flags.model_is_typed
    rules = SERVER_RULES + MODEL_RULES
    if unread := check_variables(serve, rules, model_is_typed=is_router or flags.model_is_typed):
        note(f"{', '.join(unread)}: no effect here")
    if is_router:
        assert invocation
        _route(own, invocation)
    elif flags.names_a_model:
        if own.models_dir or own.models_preset:
            note("--models-dir, --models-preset: no effect, as a model is named")
        if own.sleep_idle_seconds > 0:
            note("--sleep-idle-seconds: no effect, as only a router unloads a model")
        _serve_one(flags, sampling, chat, own)
    else:
        raise InputError(
            "name a model, as MODEL or with -m or -hf, or give --models-dir or --models-preset"
        )


@with_flags
def _check(
    flags: ModelFlags, sampling: SamplingFlags, chat: TemplateFlags, own: ServeFlags
) -> None:
    """Refuse the flags that no model could start with."""
    flags.check()
    sampling.read()
    chat.read()


def _route(own: ServeFlags, invocation: Context) -> None:
    from opdock_llm import server
    from opdock_llm.commands.routing import CatalogReader
    from opdock_llm.server import logs, router

    settings = server.Settings(names=(), api_keys=own.read(), chat_page=own.chat_page)
    tls, most = own.tls(), own.models_max
    logs.start_logging()
    try:
        reader = CatalogReader(
            own, invocation, _check, has_keys=bool(settings.api_keys), has_tls=bool(tls)
        )
        catalog = reader.read()
    finally:
        logs.flush_log()
    if 0 < most < (count := sum(entry.load_on_startup for entry in catalog.entries)):
        raise InputError(f"{count} models have load-on-startup, but --models-max is {most}")
    with server.bind(own.host, own.port) as listener:
        router.route(
            catalog, reader.read, listener, settings, tls, most=most, autoload=own.models_autoload
        )


def _serve_one(
    flags: ModelFlags, sampling: SamplingFlags, chat: TemplateFlags, own: ServeFlags
) -> None:
    from opdock_llm import server
    from opdock_llm.model import Model
    from opdock_llm.planning.report import describe_memory
    from opdock_llm.server.router_link import RouterLink

    _refuse_folder_of_models(Path(flags.path))
    settings = server.Settings(
        names=comma_list("--alias", own.alias) if own.alias else [_name_of(flags.path)],
        api_keys=own.read(),
        sampling=sampling.read(),
        samplers=sampling.chain(),
        ignore_eos=sampling.ignore_eos,
        max_tokens=-1 if own.limit is None else own.limit,
        template_options=(choice := chat.read()).options,
        shaping=choice.shaping,
        cache_prompt=own.cache_prompt,
        cache_reuse=own.cache_reuse,
        embeddings=flags.embeddings,
        chat_page=own.chat_page,
        slots=own.slots,
    )
    if own.prio:
        _prioritize(own.prio)  # Before any thread starts, so that all of them inherit it.
    if router := RouterLink.attach():
        settings = replace(settings, names=router.names, api_keys=router.api_keys)
    tls = own.tls()
    with (
        # A router reads as slowly as its client does, and drops a stalled one itself.
        server.bind(own.host, own.port, drop_stalled=not router) as listener,
        server.listen(listener, settings, tls) as http,
        flags.plan() as planned,
    ):
        choice.apply(planned.prompter)
        if planned.prompter.template is None and planned.parts.architecture.generates:
            note("the model has no chat template, so chats use ChatML; see --chat-template-file")
        sampling.over(planned.sampling_defaults)  # A damaged value stops the start.
        print(describe_memory(planned.plan), file=sys.stderr)
        with Model(planned) as model:
            if own.cache_reuse and not model.engine.can_shift:
                note("--cache-reuse: no effect, as this model's state cannot move to new positions")
            if own.mlock:
                _lock_memory()
            if own.warmup:
                model.engine.warm_up()
            server.serve(model, settings, http, router)


def _refuse_folder_of_models(path: Path) -> None:
    if path.is_dir() and not (path / "config.json").exists():
        from opdock_llm.server.router import models_dir

        if found := next(iter(models_dir.scan(path).values()), None):
            how = f"serve them all with --models-dir {path}, or name one, such as {found.model}"
            raise InputError(f"{path} is a folder of models; {how}")


def _name_of(model: str) -> str:
    """The name that clients see, which leaves out the server's folders."""
    return Path(model).absolute().name if Path(model).exists() else model.removeprefix("hf://")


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
