"""The flags of speculative decoding."""

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, flag, note, yields_to
from opdock_llm.planning.drafting import Drafting

_MODELS = ("draft-simple", "draft-mtp")
_LOOKUPS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")


class DraftingFlags(FlagGroup, title="Drafting"):
    draft_model: str | None = flag(
        "--spec-draft-model --model-draft -md MODEL", env="SPEC_DRAFT_MODEL MODEL_DRAFT"
    )
    """A smaller model with the same vocabulary, a Gemma 4's assistant, or an MTP head's file."""
    draft_repo: str | None = flag(
        "--spec-draft-hf --hf-repo-draft -hfd -hfrd USER/REPO[:QUANT]",
        env="SPEC_DRAFT_HF_REPO HFD_REPO",
        callback=yields_to("draft_model"),
    )
    """As -hf, for the drafter. A drafting head there comes before a model."""
    draft_types: str | None = flag("--spec-type TYPES", env="SPEC_TYPE")
    """none, or a comma list: ngram-simple, draft-simple, draft-mtp."""
    draft_default: bool = flag("--spec-default", False)
    """The same as --spec-type ngram-simple."""
    draft_max: int = flag(
        "--spec-draft-n-max --draft-max --draft-n --draft N",
        Drafting.max_tokens,
        env="SPEC_DRAFT_N_MAX DRAFT_MAX",
        min=0,
    )
    """The most tokens in a draft."""
    draft_min: int = flag(
        "--spec-draft-n-min --draft-min --draft-n-min N",
        Drafting.min_tokens,
        env="SPEC_DRAFT_N_MIN DRAFT_MIN",
        min=0,
    )
    """A shorter draft is not checked."""
    draft_p_min: float = flag(
        "--spec-draft-p-min --draft-p-min P",
        Drafting.min_probability,
        env="SPEC_DRAFT_P_MIN DRAFT_P_MIN",
    )
    """A model's draft ends before a token that it finds less likely."""
    draft_always: bool = flag("--spec-always", False)
    """Draft the most at every step, even at a loss."""

    def drafting(self) -> Drafting | None:
        """The drafter's own file says whether it is a draft model or an assistant."""
        types = {name.strip() for name in (self.draft_types or "").split(",")} - {""}
        if unknown := sorted(types - {"none", *_MODELS, *_LOOKUPS}):
            known = ", ".join(("none", *_MODELS, *_LOOKUPS))
            raise InputError(f"--spec-type {unknown[0]} is not one of {known}")
        if "draft-simple" in types and not self.draft_model:
            raise InputError("--spec-type draft-simple needs a drafter in its own file, as -md")
        if types == {"none"}:
            if self.draft_model:
                note("--spec-draft-model, -md: no effect, as --spec-type is none")
            return None
        return Drafting(
            model=self.draft_model or None,
            mtp="draft-mtp" in types,
            ngram=self.draft_default or not types.isdisjoint(_LOOKUPS),
            max_tokens=self.draft_max,
            min_tokens=self.draft_min,
            min_probability=self.draft_p_min,
            adaptive=not self.draft_always,
        )
