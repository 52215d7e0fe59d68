"""What `opdock plan` prints."""

import math

from opdock import InputError, format_bytes
from opdock_llm.decoder import Decoder


def forecast(decoder: Decoder, length: int, sequences: int) -> str:
    memory, prefill = decoder.memory, decoder.schedule(decoder.chunk)
    if length > (context := decoder.architecture.context_length):
        raise InputError(f"{length} tokens exceed the model's context of {context}")
    lines = [f"A prefill step of {decoder.chunk} tokens", prefill.explain(), ""]
    lines += ["A decode step", decoder.schedule(1).explain(), ""]
    lines.append("Sequence state grows with use, from the first segments above")
    for pool in memory.paged:
        kind = f"a window of {pool.window:,}" if pool.window else "full attention"
        each, layers = format_bytes(pool.page_bytes // pool.cells), len(pool.rows) // 2
        lines.append(f"  {kind}: {each} a token, in {layers} layer{'s' * (layers > 1)}")
    if memory.recurrent:
        lines.append(f"  recurrent: {format_bytes(memory.recurrent.page_bytes)} a sequence")
    if memory.checkpointed:
        size = sum(pool.peak(context) * pool.page_bytes for pool in memory.checkpointed)
        lines.append(f"  a checkpoint: at most {format_bytes(size)}")
    needed, needs = memory.footprint(length, sequences), prefill.memory[0]
    lines.append(f"  {sequences} x {length:,} tokens: {format_bytes(needed)}")
    if needed > memory.budget:
        lines[-1] += (
            f", which takes --state-budget {math.ceil(memory.enough(length, sequences) / 2**20)}"
        )
    total = sum(needs.values()) - needs["state"] + memory.budget
    lines.append(
        f"  the budget, which idle prefixes may fill: {format_bytes(memory.budget)}, "
        f"enough for a sequence of {memory.longest():,}"
    )
    whole = f"With a full budget, about {format_bytes(total)}, and each cached plan's logits"
    return "\n".join([*lines, "", whole])
