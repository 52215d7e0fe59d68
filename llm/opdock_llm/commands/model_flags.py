"""All the flags that `run`, `serve` and `plan` load a model with."""

import contextlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from opdock import OpdockError, OutOfMemoryError
from opdock_llm.commands.drafting_flags import DraftingFlags
from opdock_llm.commands.groups import note
from opdock_llm.commands.image_flags import ImageFlags
from opdock_llm.commands.memory_flags import MemoryFlags
from opdock_llm.commands.placement_flags import PlacementFlags
from opdock_llm.commands.source_flags import SourceFlags
from opdock_llm.planning.drafting import Drafting
from opdock_llm.planning.limits import Limits

if TYPE_CHECKING:
    from opdock_llm.model import PlannedModel


@dataclass(frozen=True, kw_only=True)
class ModelFlags(ImageFlags, DraftingFlags, MemoryFlags, PlacementFlags, SourceFlags):
    def plan(self) -> "PlannedModel":
        """The model on its devices, before its weights are loaded."""
        flags, drafting = replace(self, kv_type=self._one_kv_type()), self.drafting()
        try:
            planned = flags._plan(drafting, vet=True)
        except OutOfMemoryError as error:
            advice = "" if str(error).endswith("would fit") else flags._advice(drafting)
            raise OutOfMemoryError(f"{error}{advice}") from None
        model = planned.plan.model
        self.note_placement(planned.plan.holders)
        if model.parallel < self.parallel != Limits.parallel:
            note(f"-np: a step has room for the logits of only {model.parallel} requests")
        if self.context > (most := model.budget.tokens or 0):
            each = f"{planned.parts.architecture.context_length:,}"
            note(f"-c: cut to {most:,}, which is -np times the model's context of {each}")
        return planned

    def _plan(self, drafting: Drafting | None, *, vet: bool = False) -> "PlannedModel":
        from opdock_llm.model import PlannedModel

        limits = replace(
            self.limits,
            image_min_tokens=self.image_min_tokens,
            image_max_tokens=self.image_max_tokens,
        )
        return PlannedModel(
            self.path,
            self.devices,
            kv_type=self.kv_type,
            quant=self.quant,
            threads=self.threads,
            drafting=drafting,
            limits=limits,
            placement=self.placement,
            mmproj=self.projector,
            vet=vet,
        )

    def _advice(self, drafting: Drafting | None) -> str:
        """The first of the usual remedies with which the model does fit."""
        remedies: dict[str, dict[str, Any]] = {
            "--no-mmproj": {"use_mmproj": False, "mmproj": None},
            "--quant q8_0": {"quant": "q8_0"},
            "--quant q4_0": {"quant": "q4_0"},
            "--device cpu": {"device": "cpu", "tensor_split": None},
        }
        for flag, change in remedies.items():
            with contextlib.suppress(OpdockError), replace(self, **change)._plan(drafting):
                return f"; {flag} would fit"
        return ""

    def _one_kv_type(self) -> str:
        from opdock_llm.planning.parts import KV_TYPES, type_among

        usual = type_among("--kv-type", self.kv_type, KV_TYPES)
        asked = {"-ctk": self.key_type, "-ctv": self.value_type}
        names = {str(type_among(x, name, KV_TYPES) if name else usual) for x, name in asked.items()}
        widest = min(names, key=KV_TYPES.index)
        if len(names) > 1:
            note(f"-ctk, -ctv: keys and values have one type, so both are {widest}")
        return widest
