"""The flags that size a model's state and its steps."""

from dataclasses import dataclass
from typing import Annotated, Any

from opdock_llm.commands.groups import among, panel
from opdock_llm.commands.variables import OFF, ON, yields_to
from opdock_llm.planning.limits import ALL_FREE, Limits

_flag = panel("Memory and batches")
_MOST_MEBIBYTES = 1 << 40


def _mebibytes(*names: str, help: str, **options: Any) -> Any:
    return _flag(
        *names, metavar="MIB", min=-1, help=f"{help} -1 is all that is safely free.", **options
    )


@dataclass(frozen=True, kw_only=True)
class MemoryFlags:
    context: Annotated[
        int,
        _flag(
            "--ctx-size",
            "-c",
            envvar="LLAMA_ARG_CTX_SIZE",
            metavar="N",
            min=0,
            help="Tokens over all requests. 0 goes by the free memory.",
        ),
    ] = 0
    parallel: Annotated[
        int,
        _flag(
            "--parallel",
            "-np",
            envvar="LLAMA_ARG_N_PARALLEL",
            metavar="N",
            min=-1,
            help="Requests that run at once.",
        ),
    ] = Limits.parallel
    cache_ram: Annotated[
        int | None,
        _mebibytes(
            "--cache-ram",
            "-cram",
            envvar="LLAMA_ARG_CACHE_RAM",
            help="Host memory for idle prefixes.",
        ),
    ] = None
    state_budget: Annotated[
        int | None, _mebibytes("--state-budget", help="Memory for all state, whatever -c is.")
    ] = None
    fit: Annotated[
        str,
        _flag(
            "--fit",
            "-fit",
            envvar="LLAMA_ARG_FIT",
            metavar="on|off",
            callback=among(ON + OFF),
            help="If memory is short, shorten the context and leave layers on the CPU.",
        ),
    ] = "on"
    key_type: Annotated[
        str | None,
        _flag(
            "--cache-type-k",
            "-ctk",
            envvar="LLAMA_ARG_CACHE_TYPE_K",
            callback=yields_to("kv_type"),
            metavar="TYPE",
            help="--kv-type, for keys.",
        ),
    ] = None
    value_type: Annotated[
        str | None,
        _flag(
            "--cache-type-v",
            "-ctv",
            envvar="LLAMA_ARG_CACHE_TYPE_V",
            callback=yields_to("kv_type"),
            metavar="TYPE",
            help="--kv-type, for values.",
        ),
    ] = None
    chunk: Annotated[
        int,
        _flag(
            "--ubatch-size",
            "-ub",
            envvar="LLAMA_ARG_UBATCH",
            metavar="N",
            min=1,
            help="The most tokens in a step.",
        ),
    ] = Limits.chunk
    batch: Annotated[
        int,
        _flag("--batch-size", "-b", envvar="LLAMA_ARG_BATCH", metavar="N", min=1, help="Caps -ub."),
    ] = 2048
    checkpoints: Annotated[
        int | None,
        _flag(
            "--ctx-checkpoints",
            "--swa-checkpoints",
            "-ctxcp",
            envvar=["LLAMA_ARG_CTX_CHECKPOINTS", "LLAMA_ARG_SWA_CHECKPOINTS"],
            metavar="N",
            min=0,
            help="The most checkpoints within a prompt.",
        ),
    ] = None

    @property
    def limits(self) -> Limits:
        return Limits(
            state_budget=_bytes(self.state_budget),
            context=self.context or None,
            fit=self.fit in ON,
            cache_ram=_bytes(self.cache_ram),
            parallel=Limits.parallel if self.parallel == -1 else self.parallel,
            chunk=min(self.batch, self.chunk),
            checkpoints=self.checkpoints,
        )


def _bytes(mebibytes: int | None) -> int | None:
    if mebibytes is None or mebibytes == ALL_FREE:
        return mebibytes
    return min(mebibytes, _MOST_MEBIBYTES) << 20
