"""All the flags that `run`, `serve` and `plan` load a model with."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opdock import InputError, OpdockError, OutOfMemoryError
from opdock.backend import Device
from opdock_llm.commands.drafting_flags import DraftingFlags
from opdock_llm.commands.embedding_flags import EmbeddingFlags
from opdock_llm.commands.flags import OFF, ON, FlagGroup, among, flag, note, switch, yields_to
from opdock_llm.commands.hub_flags import hub_name
from opdock_llm.commands.ignored_flags import IgnoredFlags
from opdock_llm.commands.lora_flags import LoraFlags
from opdock_llm.commands.metadata_flags import MetadataFlags
from opdock_llm.commands.placement_flags import PlacementFlags
from opdock_llm.commands.rope_flags import RopeFlags
from opdock_llm.planning.drafting import Drafting
from opdock_llm.planning.limits import ALL_FREE, Limits

if TYPE_CHECKING:
    from opdock_llm.model import PlannedModel

_MAX_MEBIBYTES = 1 << 40
_YIELDS = yields_to("kv_type")


class MemoryFlags(FlagGroup, title="Memory and batches"):
    context: int = flag("--ctx-size -c N", 0, env="CTX_SIZE", min=0)
    """Tokens over all requests. 0 goes by the free memory."""
    parallel: int = flag("--parallel -np N", Limits.parallel, env="N_PARALLEL", min=-1)
    """Requests that run at once."""
    cache_ram: int | None = flag("--cache-ram -cram MIB", env="CACHE_RAM", min=-1)
    """Host memory for idle prefixes. -1 is all that is safely free."""
    state_budget: int | None = flag("--state-budget MIB", min=-1)
    """Memory for all state, whatever -c is. -1 is all that is safely free."""
    fit: str = flag("--fit -fit on|off", "on", env="FIT", callback=among(ON + OFF))
    """If memory is short, shorten the context and leave layers on the CPU."""
    k_type: str | None = flag("--cache-type-k -ctk TYPE", env="CACHE_TYPE_K", callback=_YIELDS)
    """--kv-type, for keys."""
    v_type: str | None = flag("--cache-type-v -ctv TYPE", env="CACHE_TYPE_V", callback=_YIELDS)
    """--kv-type, for values."""
    chunk: int = flag("--ubatch-size -ub N", Limits.chunk, env="UBATCH", min=1)
    """The most tokens in a step."""
    batch: int = flag("--batch-size -b N", 2048, env="BATCH", min=1)
    """Caps -ub."""
    checkpoints: int | None = flag(
        "--ctx-checkpoints --swa-checkpoints -ctxcp N", env="CTX_CHECKPOINTS SWA_CHECKPOINTS", min=0
    )
    """The most checkpoints within a prompt."""


class ImageFlags(FlagGroup, title="Images"):
    mmproj: str | None = flag("--mmproj -mm FILE", env="MMPROJ")
    """The vision tower. By default, a folder's own."""
    use_mmproj: bool = switch(
        "--mmproj-auto/--no-mmproj /--no-mmproj-auto", True, env="MMPROJ_AUTO", opposite="NO_MMPROJ"
    )
    """Whether to load a vision tower."""
    image_min_tokens: int | None = flag("--image-min-tokens N", env="IMAGE_MIN_TOKENS", min=1)
    """Smaller images are scaled up."""
    image_max_tokens: int | None = flag("--image-max-tokens N", env="IMAGE_MAX_TOKENS", min=1)
    """Larger images are scaled down."""


class ModelFlags(
    IgnoredFlags,
    EmbeddingFlags,
    LoraFlags,
    MetadataFlags,
    RopeFlags,
    ImageFlags,
    DraftingFlags,
    MemoryFlags,
    PlacementFlags,
):
    def plan(self, under_test: Device | None = None) -> "PlannedModel":
        """The model on its devices, or on one that is `under_test`, before its weights load."""
        from opdock_llm.files.gguf_choice import PROJECTOR
        from opdock_llm.files.hub import companion_of

        flags = replace(self, draft_model=self._drafter(), draft_repo=None)
        wanted = self.use_mmproj and self.mmproj is None
        if not (projector := wanted and companion_of(self.path, PROJECTOR)):
            return flags._plan_or_advise(under_test)
        try:
            return replace(flags, mmproj=projector)._plan_or_advise(under_test)
        except InputError as error:
            planned = flags._plan_or_advise(under_test)  # It raises if the model was at fault.
            note(f"{error}; so the model loads without its projector")
            return planned

    def _drafter(self) -> str | None:
        """The drafter's file, which may be a drafting head beside a model on the hub."""
        from opdock_llm.files.gguf_choice import DRAFTING_HEAD
        from opdock_llm.files.hub import companion_of

        model, types = self.path, self.draft_types or ""
        if not self.draft_repo or types.strip() == "none":
            beside = "draft-mtp" in types and not self.draft_model
            return companion_of(model, DRAFTING_HEAD) if beside else self.draft_model
        name = hub_name("-hfd", self.draft_repo, self.draft_model)
        head = not self.draft_model and (not types or "draft-mtp" in types)
        return (head and companion_of(name, DRAFTING_HEAD)) or name

    def _plan_or_advise(self, under_test: Device | None) -> "PlannedModel":
        flags, drafting = replace(self, kv_type=self._one_kv_type()), self.drafting()
        if not self.use_mmproj and self.mmproj is not None:
            note("--mmproj: no effect, as --no-mmproj is given")
        try:
            planned = flags._plan(drafting, under_test, vet=under_test is None)
        except OutOfMemoryError as error:
            if under_test or str(error).endswith("would fit"):
                raise
            advice = flags._advice(drafting)
            raise OutOfMemoryError(f"{error}{advice}") from None
        model = planned.plan.model
        self.note_placement(planned.plan.holders)
        if model.parallel < self.parallel != Limits.parallel:
            note(f"-np: a step has room for the logits of only {model.parallel} requests")
        if self.context > (most := model.budget.tokens or 0):
            each = f"{planned.parts.architecture.context_length:,}"
            note(f"-c: cut to {most:,}, which is -np times the model's context of {each}")
        return planned

    def check(self) -> None:
        """Refuse what is wrong whatever the model and the devices are."""
        from opdock_llm.modeling.model_file import QUANT_TYPES
        from opdock_llm.planning.parts import type_among

        if self.quant is not None:
            type_among("--quant", self.quant, QUANT_TYPES)
        _ = self._one_kv_type(), self._limits(), self.placement, self.rope()
        replace(self, draft_model=self.draft_model or self.draft_repo).drafting()
        _ = self.chosen_pooling(), self.adapters(), self.metadata()
        if self.hf_repo:
            hub_name("-hf", self.hf_repo, self.hf_file or self.model_flag)
        if self.draft_repo:
            hub_name("-hfd", self.draft_repo, self.draft_model)

    def _plan(
        self, drafting: Drafting | None, device: Device | None = None, *, vet: bool = False
    ) -> "PlannedModel":
        from opdock_llm.model import PlannedModel

        return PlannedModel(
            self.path,
            device or self.devices,
            kv_type=self.kv_type,
            quant=self.quant,
            threads=self.threads,
            metadata=self.metadata(),
            rope=self.rope(),
            drafting=drafting,
            limits=self._limits(),
            placement=self.placement,
            mmproj=self.use_mmproj and (self.mmproj is None or self.mmproj),
            pooling=self.chosen_pooling(),
            embd_normalize=self.embd_normalize,
            lora=self.adapters(),
            vet=vet,
        )

    def _limits(self) -> Limits:
        return Limits(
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

    def _advice(self, drafting: Drafting | None) -> str:
        """The first of the usual remedies with which the model does fit."""
        remedies: dict[str, dict[str, Any]] = {
            "--no-mmproj": {"use_mmproj": False, "mmproj": None},
            "--cpu-moe": {"cpu_moe": True},
            "--quant q8_0": {"quant": "q8_0"},
            "--quant q4_0": {"quant": "q4_0"},
            "--device cpu": {"device": "cpu", "tensor_split": None, "override_tensor": None},
        }
        for remedy, change in remedies.items():
            with contextlib.suppress(OpdockError), replace(self, **change)._plan(drafting):
                return f"; {remedy} would fit"
        return ""

    def _one_kv_type(self) -> str:
        from opdock_llm.planning.parts import KV_TYPES, type_among

        usual = type_among("--kv-type", self.kv_type, KV_TYPES)
        asked = {"-ctk": self.k_type, "-ctv": self.v_type}
        names = {str(type_among(x, name, KV_TYPES) if name else usual) for x, name in asked.items()}
        widest = min(names, key=KV_TYPES.index)
        if len(names) > 1:
            note(f"-ctk, -ctv: keys and values have one type, so both are {widest}")
        return widest


def _bytes(mebibytes: int | None) -> int | None:
    if mebibytes is None or mebibytes == ALL_FREE:
        return mebibytes
    return min(mebibytes, _MAX_MEBIBYTES) << 20
