"""`RopeOverrides`: what a user may put in the place of a model's own RoPE settings."""

from dataclasses import dataclass
from numbers import Real

from opdock import InputError

SCALINGS = ("none", "linear", "yarn")

_MAX_SCALE, _MAX_NUMBER = 2.0**20, 2.0**40
_RANGES = {
    "scale": (1 / _MAX_SCALE, _MAX_SCALE),
    "freq_base": (1, _MAX_NUMBER),
    "yarn_orig_ctx": (0, _MAX_NUMBER),
    "yarn_attn_factor": (0, _MAX_SCALE),
    "yarn_beta_fast": (0, _MAX_NUMBER),
    "yarn_beta_slow": (0, _MAX_NUMBER),
}
"""Each setting must be above the first number, and at most the second."""


@dataclass(frozen=True, kw_only=True)
class RopeOverrides:
    """llama.cpp's `--rope-*` and `--yarn-*` flags. None keeps the model's own setting."""

    scaling: str | None = None
    """`none`, `linear` or `yarn`."""
    scale: float | None = None
    """The factor by which the scaling stretches positions, and so the context."""
    freq_base: float | None = None
    yarn_orig_ctx: int | None = None
    """The context that the model was trained for."""
    yarn_ext_factor: float | None = None
    """How much of YaRN applies, from 0, which is linear scaling, to 1."""
    yarn_attn_factor: float | None = None
    """Multiplies the gain of whatever is rotated."""
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None

    def __post_init__(self) -> None:
        if self.scaling not in (None, *SCALINGS):
            kinds = ", ".join(SCALINGS)
            raise InputError(f"--rope-scaling must be one of {kinds}, not {self.scaling!r:.40}")
        for name, (above, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and above < float(value) <= most):
                raise InputError(
                    f"{flag_of(name)} must be above {above:.3g} and at most {most:.3g}, "
                    f"not {value!r:.40}"
                )
        mix: object = self.yarn_ext_factor
        if mix is not None and not (isinstance(mix, Real) and 0 <= float(mix) <= 1):
            raise InputError(f"--yarn-ext-factor must be from 0 to 1, not {mix!r:.40}")


def flag_of(field: str) -> str:
    return ("--" if field.startswith("yarn") else "--rope-") + field.replace("_", "-")
