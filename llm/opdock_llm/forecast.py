"""What `opdock plan` prints, and the part of it that `opdock serve` starts with."""

import math

from opdock import format_bytes
from opdock_llm.decoder import Decoder


def forecast(decoder: Decoder) -> str:
    lines = [f"A prefill step of {decoder.chunk} tokens", decoder.schedule(decoder.chunk).explain()]
    lines += ["", "A decode step", decoder.schedule(1).explain()]
    return "\n".join([*lines, "", memory_plan(decoder)])


def memory_plan(decoder: Decoder) -> str:
    memory, info = decoder.memory, decoder.scheduler.devices[0].info
    parts = {**decoder.fixed, "sequence state": memory.budget}
    lines = [f"Memory on {info.name}: at most {format_bytes(sum(parts.values()))}"]
    lines += (f"  {name}: {format_bytes(size)}" for name, size in parts.items())
    lines[-1] += ", taken as it is used, which idle prefixes may fill"
    for pool in memory.paged:
        kind = f"a window of {pool.window:,}" if pool.window else "full attention"
        each, layers = format_bytes(pool.page_bytes // pool.cells), len(pool.rows) // 2
        lines.append(f"    {kind}: {each} a token, in {layers} layer{'s' * (layers > 1)}")
    if memory.recurrent:
        lines.append(f"    recurrent: {format_bytes(memory.recurrent.page_bytes)} a sequence")
    if memory.checkpointed:
        size = sum(pool.peak(memory.longest()) * pool.page_bytes for pool in memory.checkpointed)
        lines.append(f"    a checkpoint: at most {format_bytes(size)}")
    if tokens := memory.sizing.tokens:
        needed = memory.sizing.for_tokens(tokens)
        lines.append(f"    {tokens:,} tokens over all requests: {format_bytes(needed)}")
        if needed > memory.budget:
            lines[-1] += f", which takes --state-budget {math.ceil(needed / 2**20)}"
    if memory.host_budget:
        lines.append(f"Idle prefixes in host memory: at most {format_bytes(memory.host_budget)}")
    lines.append(f"Requests: {decoder.parallel} at once, each of up to {memory.longest():,} tokens")
    return "\n".join(lines)
