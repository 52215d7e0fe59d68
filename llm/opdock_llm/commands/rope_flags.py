"""The flags that override a model's RoPE. Each defaults to llama.cpp's value for "not set"."""

import math

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, flag, yields_to
from opdock_llm.modeling.rope_overrides import RopeOverrides


class RopeFlags(FlagGroup, title="RoPE (by default, the model's own)"):
    rope_scaling: str | None = flag("--rope-scaling KIND", env="ROPE_SCALING_TYPE")
    """none, linear or yarn."""
    rope_scale: float | None = flag(
        "--rope-scale X", env="ROPE_SCALE", callback=yields_to("rope_freq_scale")
    )
    """Stretch the context by this factor."""
    rope_freq_scale: float | None = flag(
        "--rope-freq-scale X", env="ROPE_FREQ_SCALE", callback=yields_to("rope_scale")
    )
    """The inverse of --rope-scale."""
    rope_freq_base: float | None = flag("--rope-freq-base X", env="ROPE_FREQ_BASE")
    """The base of the frequencies."""
    yarn_orig_ctx: int | None = flag("--yarn-orig-ctx N", env="YARN_ORIG_CTX")
    """The context that the model was trained for."""
    yarn_ext_factor: float | None = flag("--yarn-ext-factor X", env="YARN_EXT_FACTOR")
    """From 0, which is linear scaling, to 1, which is YaRN."""
    yarn_attn_factor: float | None = flag("--yarn-attn-factor X", env="YARN_ATTN_FACTOR")
    """Multiplies the rotated queries and keys."""
    yarn_beta_fast: float | None = flag("--yarn-beta-fast X", env="YARN_BETA_FAST")
    """Pairs that turn more often in the original context are not scaled."""
    yarn_beta_slow: float | None = flag("--yarn-beta-slow X", env="YARN_BETA_SLOW")
    """Pairs that turn less often are fully scaled."""

    def rope(self) -> RopeOverrides:
        scale = self.rope_scale
        if inverse := self.rope_freq_scale:
            if inverse < 0:
                raise InputError(f"--rope-freq-scale must not be negative, as {inverse} is")
            if scale is not None and not math.isclose(scale * inverse, 1, rel_tol=1e-3):
                raise InputError("--rope-freq-scale is the inverse of --rope-scale; give one")
            scale = scale or 1 / inverse
        return RopeOverrides(
            scaling=self.rope_scaling,
            scale=scale,
            freq_base=self.rope_freq_base or None,
            yarn_orig_ctx=self.yarn_orig_ctx or None,
            yarn_ext_factor=_unless_negative(self.yarn_ext_factor),
            yarn_attn_factor=_unless_negative(self.yarn_attn_factor),
            yarn_beta_fast=_unless_negative(self.yarn_beta_fast),
            yarn_beta_slow=_unless_negative(self.yarn_beta_slow),
        )


def _unless_negative(value: float | None) -> float | None:
    return None if value is None or value < 0 else value
