"""The flags of every command that takes a model: which one, in what types, on how many threads."""

from dataclasses import dataclass
from typing import Annotated

from typer import Argument

from opdock import InputError
from opdock_llm.commands.groups import panel
from opdock_llm.commands.variables import yields_to

_flag = panel("Model")


@dataclass(frozen=True, kw_only=True)
class SourceFlags:
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder or a hub name."),
    ] = None
    model_flag: Annotated[
        str | None,
        _flag(
            "--model",
            "-m",
            envvar="LLAMA_ARG_MODEL",
            callback=yields_to("model"),
            metavar="MODEL",
            help="The same as the argument.",
        ),
    ] = None
    quant: Annotated[
        str | None,
        _flag(metavar="TYPE", help="Convert the matrices to q8_0, q4_0, f16, bf16 or f32."),
    ] = None
    kv_type: Annotated[
        str, _flag(metavar="TYPE", help="The KV cache's type: f16, bf16, f32, q8_0 or q4_0.")
    ] = "f16"
    thread_count: Annotated[
        int,
        _flag(
            "--threads",
            "-t",
            envvar="LLAMA_ARG_THREADS",
            metavar="N",
            min=-1,
            help="For work on the host. -1 is its physical cores.",
        ),
    ] = -1

    @property
    def names_a_model(self) -> bool:
        return bool(self.model or self.model_flag)

    @property
    def path(self) -> str:
        if self.model and self.model_flag:
            raise InputError(f"{self.model!r} and -m both name a model; give one")
        if not (path := self.model or self.model_flag):
            raise InputError("name a model, as MODEL or with -m")
        return path

    @property
    def threads(self) -> int | None:
        return None if self.thread_count == -1 else self.thread_count
