"""Which layers have a sliding window, and how wide it is."""

from opdock_llm.modeling.model_file import ModelFile


def sliding_layers(file: ModelFile, period: int | None = None) -> list[bool]:
    """Whether each layer slides. Files list that, or give the period of the global layers.

    `period` is the family's own. With none, every layer slides.
    """
    if kinds := file.kinds(None, "layer_types", among=("full_attention", "sliding_attention")):
        return [kind == "sliding_attention" for kind in kinds]
    keys = "attention.sliding_window_pattern", "sliding_window_pattern"
    if isinstance(file.setting(*keys), list):
        return file.kinds(*keys, among=(False, True))
    return all_but_every(file.count(*keys, default=period or file.layers + 1), file.layers)


def all_but_every(period: int, layers: int) -> list[bool]:
    """True for each layer but the last of each period."""
    return [(at + 1) % period != 0 for at in range(layers)]


def windows_of(file: ModelFile, sliding: list[bool]) -> list[int | None]:
    """Each layer's window, or None for a global layer."""
    window = file.optional_count("attention.sliding_window", "sliding_window") or None
    return [window if slides else None for slides in sliding]
