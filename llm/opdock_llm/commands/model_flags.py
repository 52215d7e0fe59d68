"""The flags that say which model to load, where, and with how much memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from typer import Argument, Option

from opdock import InputError, OpdockError, OutOfMemoryError
from opdock_llm.commands.groups import note
from opdock_llm.commands.moot import AUTO, OFF, ON, among
from opdock_llm.limits import ALL_FREE, Limits

if TYPE_CHECKING:
    from opdock_llm.decoder import Decoder
    from opdock_llm.files import Folder, GgufFile

Opened: TypeAlias = "tuple[Decoder, GgufFile | Folder]"

MODEL = "A GGUF file, a Hugging Face folder or a hub name."
DeviceNames = Annotated[
    str | None,
    Option(
        "--device",
        "-dev",
        help="A device, or several by preference. By default, the best GPU or else the CPU.",
    ),
]
Quant = Annotated[str | None, Option(help="Convert the weights: q8_0, q4_0, f16, bf16 or f32.")]
KvType = Annotated[str, Option(help="The type of the KV cache: f16, bf16, f32, q8_0 or q4_0.")]


def _memory(*names: str, help: str, **options: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Memory and batches", **options)


def _mebibytes(*names: str, help: str) -> Any:
    return _memory(*names, help=f"{help} -1 is all that is safely free.", min=-1, max=1 << 40)


def _placing(*names: str, help: str, **options: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Placement, drafting and images", **options)


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[str | None, Argument(metavar="MODEL", help=MODEL)] = None
    model_flag: Annotated[str | None, Option("--model", "-m", help="The same as MODEL.")] = None
    device: DeviceNames = None
    quant: Quant = None
    threads: Annotated[
        int, Option("--threads", "-t", min=-1, help="-1 is the physical cores.")
    ] = -1

    context: Annotated[
        int, _memory("--ctx-size", "-c", min=0, help="Tokens over all requests. 0: the model's.")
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
    key_type: Annotated[str | None, _memory("--cache-type-k", "-ctk", help="For keys.")] = None
    value_type: Annotated[str | None, _memory("--cache-type-v", "-ctv", help="For values.")] = None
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

    gpu_layers: Annotated[
        str, _placing("--n-gpu-layers", "--gpu-layers", "-ngl", help="all, or 0 for the CPU.")
    ] = "auto"
    split_mode: Annotated[
        str | None,
        _placing(
            "--split-mode",
            "-sm",
            callback=among(("none", "layer", "row", "tensor")),
            help="A model runs on one device.",
        ),
    ] = None
    tensor_split: Annotated[str | None, _placing("--tensor-split", "-ts", help="Refused.")] = None
    draft_model: Annotated[
        str | None, _placing("--spec-draft-model", "--model-draft", "-md", help="Refused.")
    ] = None
    draft_type: Annotated[str, _placing("--spec-type", help="Only none.")] = "none"
    draft_tokens: Annotated[
        int | None, _placing("--spec-draft-n-max", min=0, help="Nothing drafts.")
    ] = None
    projector: Annotated[str | None, _placing("--mmproj", "-mm", help="Refused.")] = None

    @property
    def path(self) -> str:
        if self.model and self.model_flag:
            raise InputError(f"{self.model!r} and -m both name a model; give one")
        if not (path := self.model or self.model_flag):
            raise InputError("name a model, as MODEL or with -m")
        return path

    @contextlib.contextmanager
    def open(self) -> Iterator[Opened]:
        """A decoder whose weights are not loaded yet, and its file."""
        self._refuse_unbuilt()
        flags = replace(self, kv_type=self._one_kv_type())
        with contextlib.ExitStack() as stack:
            try:
                decoder, file = stack.enter_context(flags._open())
            except OutOfMemoryError as error:
                advice = "" if str(error).endswith("would fit") else flags._advice()
                raise OutOfMemoryError(f"{error}{advice}") from None
            self._check_offload(decoder, file)
            if decoder.parallel < self.parallel != Limits.parallel:
                note(f"-np: a step has room for the logits of only {decoder.parallel} requests")
            yield decoder, file

    def _open(self) -> contextlib.AbstractContextManager[Opened]:
        from opdock_llm.loading import open_decoder

        limits = Limits(
            state_budget=_bytes(self.state_budget),
            context=self.context or None,
            fit=self.fit in ON,
            cache_ram=_bytes(self.cache_ram),
            parallel=Limits.parallel if self.parallel == -1 else self.parallel,
            chunk=min(self.batch, self.chunk),
            checkpoints=self.checkpoints,
        )
        return open_decoder(
            self.path,
            "cpu" if self.gpu_layers == "0" or self.device == "none" else self.device,
            kv_type=self.kv_type,
            quant=self.quant,
            threads=None if self.threads == -1 else self.threads,
            limits=limits,
        )

    def _advice(self) -> str:
        """The first of the usual remedies with which the model does fit."""
        remedies: dict[str, dict[str, Any]] = {
            "--quant q8_0": {"quant": "q8_0"},
            "--quant q4_0": {"quant": "q4_0"},
            "--device cpu": {"device": "cpu"},
        }
        for flag, change in remedies.items():
            with contextlib.suppress(OpdockError), replace(self, **change)._open():
                return f"; {flag} would fit"
        return ""

    def _one_kv_type(self) -> str:
        from opdock_llm.loading import KV_TYPES, type_among

        asked = {"-ctk": self.key_type, "-ctv": self.value_type}
        names = {str(type_among(x, name or self.kv_type, KV_TYPES)) for x, name in asked.items()}
        widest = min(names, key=KV_TYPES.index)
        if len(names) > 1:
            note(f"-ctk, -ctv: keys and values have one type, so both are {widest}")
        return widest

    def _refuse_unbuilt(self) -> None:
        several = "," in (self.device or "")
        splitting = "splitting a model over devices"
        needs = {
            "--tensor-split": "," in (self.tensor_split or "").replace("/", ",") and splitting,
            "--split-mode": several and self.split_mode not in (None, "none") and splitting,
            "--spec-draft-model (--model-draft)": self.draft_model and "drafting",
            "--spec-type": self.draft_type != "none" and "drafting",
            "--mmproj": self.projector and "image input",
        }
        for flag, feature in needs.items():
            if feature:
                raise InputError(f"{flag} needs {feature}, which opdock does not have")
        if self.split_mode or self.tensor_split:
            flag = "--split-mode, -sm" if self.split_mode else "--tensor-split, -ts"
            note(f"{flag}: no effect, as the model runs on one device")
        if self.draft_tokens is not None:
            note("--spec-draft-n-max: no effect, as nothing drafts")
        if not (self.gpu_layers.isdecimal() or self.gpu_layers in ("all", *AUTO)):
            raise InputError(f"-ngl must be a number of layers or all, not {self.gpu_layers!r}")

    def _check_offload(self, decoder: "Decoder", file: "GgufFile | Folder") -> None:
        from opdock_llm.checkpoint import Checkpoint

        if self.gpu_layers in ("0", *AUTO):
            return
        if decoder.scheduler.devices[0].info.kind in ("cpu", "reference"):
            note("--n-gpu-layers, -ngl: no effect, as the device is no GPU")
        elif self.gpu_layers != "all" and int(self.gpu_layers) < (all_ := Checkpoint(file).layers):
            raise InputError(
                f"-ngl {self.gpu_layers} (--n-gpu-layers) of {all_} layers needs a partial "
                "offload, which opdock does not have; give all or 0"
            )


def _bytes(mebibytes: int | None) -> int | None:
    return mebibytes if mebibytes is None or mebibytes == ALL_FREE else mebibytes << 20
