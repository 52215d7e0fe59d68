"""The flags that say which model to load, and with how much memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from opdock import InputError, OpdockError, OutOfMemoryError
from opdock_llm.commands.drafting_flags import DraftingFlags
from opdock_llm.commands.groups import note
from opdock_llm.commands.image_flags import ImageFlags
from opdock_llm.commands.moot import OFF, ON, among
from opdock_llm.commands.placement_flags import PlacementFlags
from opdock_llm.drafting import Drafting
from opdock_llm.limits import ALL_FREE, Limits

if TYPE_CHECKING:
    from opdock_llm.parts import Parts

MODEL = "A GGUF file, a Hugging Face folder or a hub name."
Quant = Annotated[str | None, Option(help="Convert the weights: q8_0, q4_0, f16, bf16 or f32.")]
KvType = Annotated[str, Option(help="The type of the KV cache: f16, bf16, f32, q8_0 or q4_0.")]


def _memory(*names: str, help: str, **options: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Memory and batches", **options)


def _mebibytes(*names: str, help: str) -> Any:
    return _memory(*names, help=f"{help} -1 is all that is safely free.", min=-1, max=1 << 40)


@dataclass(frozen=True)
class ModelFlags(ImageFlags, DraftingFlags, PlacementFlags):
    model: Annotated[str | None, Argument(metavar="MODEL", help=MODEL)] = None
    model_flag: Annotated[str | None, Option("--model", "-m", help="The same as MODEL.")] = None
    quant: Quant = None
    threads: Annotated[
        int, Option("--threads", "-t", min=-1, help="-1 is the physical cores.")
    ] = -1

    context: Annotated[
        int, _memory("--ctx-size", "-c", min=0, help="Tokens over all requests. 0: by free memory.")
    ] = 0
    parallel: Annotated[
        int, _memory("--parallel", "-np", min=-1, help="The requests that run at once.")
    ] = Limits.parallel
    cache_ram: Annotated[
        int | None, _mebibytes("--cache-ram", "-cram", help="MiB of host memory for idle prefixes.")
    ] = None
    state_budget: Annotated[
        int | None, _mebibytes("--state-budget", help="MiB of sequence state, whatever -c is.")
    ] = None
    fit: Annotated[
        str,
        _memory(
            "--fit",
            "-fit",
            callback=among(ON + OFF),
            help="off: with no -c, refuse unless the model's whole context fits.",
        ),
    ] = "on"
    kv_type: KvType = "f16"
    key_type: Annotated[
        str | None, _memory("--cache-type-k", "-ctk", help="--kv-type, for keys.")
    ] = None
    value_type: Annotated[
        str | None, _memory("--cache-type-v", "-ctv", help="--kv-type, for values.")
    ] = None
    batch: Annotated[int, _memory("--batch-size", "-b", min=1, help="Caps -ub.")] = 2048
    chunk: Annotated[
        int, _memory("--ubatch-size", "-ub", min=1, help="The most tokens in one step.")
    ] = Limits.chunk
    checkpoints: Annotated[
        int | None,
        _memory(
            "--ctx-checkpoints",
            "--swa-checkpoints",
            "-ctxcp",
            min=0,
            help="The most checkpoints within one prompt.",
        ),
    ] = None

    @property
    def path(self) -> str:
        if self.model and self.model_flag:
            raise InputError(f"{self.model!r} and -m both name a model; give one")
        if not (path := self.model or self.model_flag):
            raise InputError("name a model, as MODEL or with -m")
        return path

    @contextlib.contextmanager
    def open(self) -> Iterator["Parts"]:
        """The model's parts, whose weights are not loaded yet."""
        flags, drafting = replace(self, kv_type=self._one_kv_type()), self.drafting()
        with contextlib.ExitStack() as stack:
            try:
                parts = stack.enter_context(flags._open(drafting))
            except OutOfMemoryError as error:
                advice = "" if str(error).endswith("would fit") else flags._advice(drafting)
                raise OutOfMemoryError(f"{error}{advice}") from None
            decoder = parts.decoder
            self.note_placement(decoder.devices)
            if decoder.parallel < self.parallel != Limits.parallel:
                note(f"-np: a step has room for the logits of only {decoder.parallel} requests")
            if self.context > (most := decoder.memory.sizing.tokens or 0):
                each = f"{decoder.architecture.context_length:,}"
                note(f"-c: cut to {most:,}, which is -np times the model's context of {each}")
            yield parts

    def _open(self, drafting: Drafting | None) -> contextlib.AbstractContextManager["Parts"]:
        from opdock_llm.parts import open_parts

        limits = Limits(
            state_budget=_bytes(self.state_budget),
            context=self.context or None,
            fit=self.fit in ON,
            cache_ram=_bytes(self.cache_ram),
            parallel=Limits.parallel if self.parallel == -1 else self.parallel,
            chunk=min(self.batch, self.chunk),
            checkpoints=self.checkpoints,
            image_min_tokens=self.image_min_tokens,
            image_max_tokens=self.image_max_tokens,
        )
        return open_parts(
            self.path,
            self.devices,
            kv_type=self.kv_type,
            quant=self.quant,
            threads=None if self.threads == -1 else self.threads,
            drafting=drafting,
            limits=limits,
            placement=self.placement,
            mmproj=self.projector,
        )

    def _advice(self, drafting: Drafting | None) -> str:
        """The first of the usual remedies with which the model does fit."""
        remedies: dict[str, dict[str, Any]] = {
            "--no-mmproj": {"no_mmproj": True, "mmproj": None},
            "--quant q8_0": {"quant": "q8_0"},
            "--quant q4_0": {"quant": "q4_0"},
            "--device cpu": {"device": "cpu", "tensor_split": None},
        }
        for flag, change in remedies.items():
            with contextlib.suppress(OpdockError), replace(self, **change)._open(drafting):
                return f"; {flag} would fit"
        return ""

    def _one_kv_type(self) -> str:
        from opdock_llm.loading import KV_TYPES, type_among

        usual = type_among("--kv-type", self.kv_type, KV_TYPES)
        asked = {"-ctk": self.key_type, "-ctv": self.value_type}
        names = {str(type_among(x, name, KV_TYPES) if name else usual) for x, name in asked.items()}
        widest = min(names, key=KV_TYPES.index)
        if len(names) > 1:
            note(f"-ctk, -ctv: keys and values have one type, so both are {widest}")
        return widest


def _bytes(mebibytes: int | None) -> int | None:
    return mebibytes if mebibytes is None or mebibytes == ALL_FREE else mebibytes << 20
