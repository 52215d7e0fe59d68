"""What `opdock plan` prints, and the part of it that `opdock serve` starts with."""

import math

from opdock import TensorParallel, format_bytes
from opdock_llm.engine.decoder import Decoder


def forecast(decoder: Decoder) -> str:
    lines = [f"A prefill step of {decoder.chunk} tokens", decoder.schedule(decoder.chunk).explain()]
    lines += ["", "A decode step", decoder.schedule(1).explain()]
    return "\n".join([*lines, "", memory_plan(decoder)])


def memory_plan(decoder: Decoder) -> str:
    memory, page_bytes, lines = decoder.memory, decoder.memory.sizing.page_bytes, []
    rooms = (
        (memory.sizing.devices[at], decoder.fixed[at], x) for at, x in _holdings(decoder).items()
    )
    used = [each for each in rooms if each[0].model or any(each[0].page_bytes.values())]
    for room, fixed, holding in used:
        parts = {**fixed, "sequence state": memory.sizing.most(room, memory.budget)}
        lines.append(f"Memory on {room.name}: at most {format_bytes(sum(parts.values()))}")
        lines[-1] += f", for {holding}" if len(used) > 1 else ""
        lines += (f"  {name}: {format_bytes(size)}" for name, size in parts.items())
    if len(used) > 1:
        lines.append(f"Sequence state on all devices: {format_bytes(memory.budget)}")
    lines[-1] += ", taken as it is used, which idle prefixes may fill"
    for pool in memory.paged:
        kind = f"a window of {pool.window:,}" if pool.window else "full attention"
        each, layers = format_bytes(page_bytes[pool] // pool.cells), len(pool.rows) // 2
        lines.append(f"    {kind}: {each} a token, in {layers} layer{'s' * (layers > 1)}")
    if memory.recurrent:
        lines.append(f"    recurrent: {format_bytes(page_bytes[memory.recurrent])} a sequence")
    if memory.checkpointed:
        size = sum(pool.peak(memory.longest()) * page_bytes[pool] for pool in memory.checkpointed)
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


def _holdings(decoder: Decoder) -> dict[int, str]:
    """Each device's part of the model, in words and in the order of the layers."""
    holdings, done = {}, 0
    by_tensor = isinstance(decoder.scheduler.split, TensorParallel)
    for device, share in decoder.memory.shares.items():
        count = round(share * decoder.architecture.layer_count)
        layers = f"layers {done} to {done + count - 1}" if count > 1 else f"layer {done}"
        holdings[device], done = f"{share:.0%} of each layer" if by_tensor else layers, done + count
    others = (at for at in range(len(decoder.fixed)) if at not in holdings)
    return holdings | dict.fromkeys(others, "what the others decline")
