"""The flags of speculative decoding."""

from dataclasses import dataclass
from typing import Annotated

from opdock import InputError
from opdock_llm.commands.groups import note, panel
from opdock_llm.commands.moot import moot
from opdock_llm.planning.drafting import Drafting

_MODELS = ("draft-simple", "draft-mtp")
_LOOKUPS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
_TUNING = (
    *(f"--spec-ngram-mod-n-{name}" for name in ("min", "max", "match")),
    *(f"--spec-{x}-{name}" for x in _LOOKUPS[:3] for name in ("size-n", "size-m", "min-hits")),
)

_flag = panel("Drafting")


@dataclass(frozen=True, kw_only=True)
class DraftingFlags:
    draft_model: Annotated[
        str | None,
        _flag(
            "--spec-draft-model",
            "--model-draft",
            "-md",
            metavar="MODEL",
            envvar=["LLAMA_ARG_SPEC_DRAFT_MODEL", "LLAMA_ARG_MODEL_DRAFT"],
            help="A smaller model with the same vocabulary, or the assistant of a Gemma 4.",
        ),
    ] = None
    draft_types: Annotated[
        str | None,
        _flag(
            "--spec-type",
            metavar="TYPES",
            envvar="LLAMA_ARG_SPEC_TYPE",
            help="none, or a comma list: ngram-simple, draft-simple, draft-mtp.",
        ),
    ] = None
    draft_default: Annotated[
        bool, _flag("--spec-default", help="The same as --spec-type ngram-simple.")
    ] = False
    draft_most: Annotated[
        int,
        _flag(
            "--spec-draft-n-max",
            "--draft-max",
            envvar=["LLAMA_ARG_SPEC_DRAFT_N_MAX", "LLAMA_ARG_DRAFT_MAX"],
            metavar="N",
            min=0,
            help="The most tokens in a draft.",
        ),
    ] = Drafting.max_tokens
    draft_least: Annotated[
        int,
        _flag(
            "--spec-draft-n-min",
            "--draft-min",
            envvar=["LLAMA_ARG_SPEC_DRAFT_N_MIN", "LLAMA_ARG_DRAFT_MIN"],
            metavar="N",
            min=0,
            help="Check no shorter draft.",
        ),
    ] = Drafting.min_tokens
    draft_confidence: Annotated[
        float,
        _flag(
            "--spec-draft-p-min",
            "--draft-p-min",
            envvar=["LLAMA_ARG_SPEC_DRAFT_P_MIN", "LLAMA_ARG_DRAFT_P_MIN"],
            metavar="P",
            help="A model's draft ends before a token that it finds less likely.",
        ),
    ] = Drafting.min_probability
    draft_always: Annotated[
        bool, _flag("--spec-always", help="Draft the most at every step, even at a loss.")
    ] = False
    draft_tuning: Annotated[int | None, moot(*_TUNING, why="a lookup finds its own lengths")] = None
    draft_placement: Annotated[
        str | None,
        moot(
            *("--spec-draft-ngl", "--gpu-layers-draft", "--n-gpu-layers-draft", "-ngld"),
            *("--spec-draft-device", "--device-draft", "-devd"),
            why="a drafter runs on the model's devices",
        ),
    ] = None
    draft_kv_type: Annotated[
        str | None,
        moot(
            *("--spec-draft-type-k", "--cache-type-k-draft", "-ctkd"),
            *("--spec-draft-type-v", "--cache-type-v-draft", "-ctvd"),
            why="a drafter's cache has the type of the model's",
        ),
    ] = None

    def drafting(self) -> Drafting | None:
        """The drafter's own file says whether it is a draft model or an assistant."""
        types = {name.strip() for name in (self.draft_types or "").split(",")} - {""}
        if unknown := sorted(types - {"none", *_MODELS, *_LOOKUPS}):
            known = ", ".join(("none", *_MODELS, *_LOOKUPS))
            raise InputError(f"--spec-type {unknown[0]} is not one of {known}")
        if (needy := sorted(types.intersection(_MODELS))) and not self.draft_model:
            raise InputError(f"--spec-type {needy[0]} needs a drafter in a file of its own, as -md")
        if types == {"none"}:
            if self.draft_model:
                note("--spec-draft-model, -md: no effect, as --spec-type is none")
            return None
        return Drafting(
            model=self.draft_model or None,
            ngram=self.draft_default or not types.isdisjoint(_LOOKUPS),
            max_tokens=self.draft_most,
            min_tokens=self.draft_least,
            min_probability=self.draft_confidence,
            adaptive=not self.draft_always,
        )
