"""llama-server's flags that have nothing to do here. Each is accepted with a note."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated, Any

from typer import BadParameter, Option

from opdock_llm.commands.groups import note

ON, OFF = ("on", "1", "true", "enabled"), ("off", "0", "false", "disabled")
AUTO = ("auto", "-1")


def among(choices: Collection[str]) -> Callable[[str | None], str | None]:
    def check(value: str | None) -> str | None:
        if value is not None and value not in choices:
            raise BadParameter(f"{value!r} is not one of {', '.join(choices)}")
        return value

    return check


def moot(*names: str, why: str, choices: Collection[str] = ()) -> Any:
    def noted(value: Any) -> None:
        if value is not None and value is not False:
            if choices:
                among(choices)(value)
            note(f"{', '.join(names)}: no effect, as {why}")

    panel = "Accepted from llama-server, with no effect"
    return Option(*names, help=f"{why[0].upper()}{why[1:]}.", callback=noted, rich_help_panel=panel)


_READ = "weights are read into memory, and never mapped"
_NO_UI = "there is no web page"


@dataclass(frozen=True)
class MootFlags:
    flash_attn: Annotated[
        str | None,
        moot(
            "--flash-attn",
            "-fa",
            why="attention is fused wherever the device can",
            choices=ON + OFF + AUTO,
        ),
    ] = None
    mmap: Annotated[bool, moot("--mmap", why=_READ)] = False
    no_mmap: Annotated[bool, moot("--no-mmap", why=_READ)] = False
    kv_unified: Annotated[
        bool, moot("--kv-unified", "-kvu", why="all requests always share one pool")
    ] = False
    kv_offload: Annotated[
        bool, moot("--kv-offload", "-kvo", why="the cache is always on the model's device")
    ] = False
    cache_reuse: Annotated[
        int | None, moot("--cache-reuse", why="only exact prefixes are reused, never shifted ones")
    ] = None
    no_context_shift: Annotated[
        bool, moot("--no-context-shift", why="a context is never shifted")
    ] = False
    jinja: Annotated[bool, moot("--jinja", why="templates are always Jinja")] = False
    no_webui: Annotated[bool, moot("--no-webui", "--nowebui", "--no-ui", why=_NO_UI)] = False
    mcp_proxy: Annotated[bool, moot("--webui-mcp-proxy", "--ui-mcp-proxy", why=_NO_UI)] = False
