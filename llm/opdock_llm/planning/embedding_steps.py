"""Sizes the steps that give hidden states for pooling, in the place of logits."""

from collections import abc

from opdock.backend import DeviceInfo
from opdock_llm.modeling.pooling import Pooling, needs_every_row
from opdock_llm.planning.steps import StepGraphs

HIDDEN_STATES = "hidden states to pool"

_ENCODER_PLANS = 4
"""An encoder's shapes differ only in their tokens, so all come to less than four of the largest."""
_FREE_SHARE = 1 / 16


def room_for_pooling(
    graphs: StepGraphs,
    pooling: Pooling | None,
    chunk: int,
    infos: abc.Sequence[DeviceInfo],
    plans: int,
) -> list[int]:
    """By device, the bytes that so many cached `plans` of such steps take beside the model's."""
    architecture, none = graphs.architecture, [0] * len(infos)
    if not pooling or not pooling.stated:
        return none  # A last token's state is no larger than the logits that it replaces.
    if graphs.fixed:
        if not architecture.generates:
            return none
        shapes = (x._replace(embeds=True) for x in graphs.fixed.shapes if x.tokens <= chunk)
        by_device = zip(*(graphs.sizing_schedule(x).memory for x in shapes), strict=True)
        return [sum(x["input"] + x["output"] + x["program"] for x in xs) for xs in by_device]
    if architecture.causal and not needs_every_row(pooling.modes):
        return none
    largest = graphs.sizing_schedule(graphs.embedding(graphs.prefill_shape(chunk, chunk)))
    usual = graphs.sizing_schedule(graphs.prefill_shape(chunk, 1))
    sizes = []
    for needs, others, info in zip(largest.memory, usual.memory, infos, strict=True):
        cached = (plans if architecture.causal else _ENCODER_PLANS) * needs["output"]
        outputs = max(needs["output"], min(cached, int(_FREE_SHARE * info.free_memory)))
        sizes.append(outputs + max(0, needs["scratch"] - others["scratch"]))
    return sizes
