"""llama-server's flags that have nothing to do here. Each gets a note, and no line of help."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from opdock_llm.commands.groups import among, note
from opdock_llm.commands.variables import AUTO, OFF, ON


def moot(*names: str, why: str, choices: Collection[str] = ()) -> Any:
    def noted(value: Any) -> None:
        if value is not None and value is not False:
            if choices:
                among(choices)(value)
            note(f"{', '.join(names)}: no effect, as {why}")

    return Option(*names, callback=noted, hidden=True)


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
