"""A `MemoryPlan` in words: what `opdock plan` prints, and what `opdock serve` starts with."""

import math
from collections.abc import Iterator

from opdock import TensorParallel, format_bytes
from opdock_llm.planning.memory_plan import MemoryPlan


def describe_steps(plan: MemoryPlan) -> str:
    model = plan.model
    prefill, decode = (model.schedule(tokens).explain() for tokens in (model.chunk, 1))
    parts = [f"A prefill step of {model.chunk} tokens\n{prefill}", f"A decode step\n{decode}"]
    return "\n\n".join([*parts, _describe_shapes(plan)] if model.graphs.fixed else parts)


def _describe_shapes(plan: MemoryPlan) -> str:
    fixed, asking = plan.model.graphs.fixed, [x.name for x in plan.holders if x.batch_sizes]
    assert fixed
    lines = [f"Fixed shapes, for the batch sizes of {' and '.join(asking)}"]
    lines += (
        f"  tokens: {x.tokens}, rows of logits: {x.logit_rows}, sequences: {x.sequences}"
        for x in fixed.shapes
    )
    for name, counts in ("page-table columns", fixed.columns), ("segments", fixed.segments):
        lines += [f"  {name} in each: {', '.join(map(str, counts))}"] if counts else []
    if plan.tower:
        lines.append(f"  the vision tower keeps its own shapes, of {plan.tower.chunk} patches")
    return "\n".join(lines)


def describe_memory(plan: MemoryPlan) -> str:
    budget, lines = plan.model.budget, []
    if adapters := plan.model.graphs.adapters:
        lines.append(
            f"LoRA adapters: {len(adapters)}, with {format_bytes(adapters.nbytes)} of the weights"
        )
    cache, page_bytes = budget.cache, budget.page_bytes
    rooms = ((budget.rooms.devices[at], holding) for at, holding in _holdings(plan).items())
    used = [(room, holding) for room, holding in rooms if room.in_use]
    for room, holding in used:
        parts = dict.fromkeys(("weights", "scratch"), 0) | dict(room.reserved)
        if cache.pools:
            parts["sequence state"] = budget.most_in(room, budget.total)
        lines.append(f"Memory on {room.name}: at most {format_bytes(sum(parts.values()))}")
        lines[-1] += f", for {holding}" if len(used) > 1 else ""
        lines += (f"  {name}: {format_bytes(size)}" for name, size in parts.items())
    if not cache.pools:
        return "\n".join([*lines, _describe_texts(plan)])
    if len(used) > 1:
        lines.append(f"Sequence state on all devices: {format_bytes(budget.total)}")
    taken = "at load" if budget.fixed else "as it is used"
    lines[-1] += f", taken {taken}, which idle prefixes may fill"
    pages = {pool: count * pool.segment_pages for pool, count in budget.segments.items()}
    for pool in cache.paged:
        kind = f"a window of {pool.window:,}" if pool.window else "full attention"
        each, layers = format_bytes(page_bytes[pool] // pool.page_size), len(pool.rows) // 2
        lines.append(f"    {kind}: {each} a token, in {layers} layer{'s' * (layers > 1)}")
        lines[-1] += f"; room for {pages[pool] * pool.page_size:,}"
    if recurrent := cache.recurrent:
        each = format_bytes(page_bytes[recurrent])
        lines.append(f"    recurrent: {each} a sequence; room for {pages[recurrent]:,}")
    if cache.checkpointed:
        size = sum(pool.peak(budget.longest) * page_bytes[pool] for pool in cache.checkpointed)
        lines.append(f"    a checkpoint: at most {format_bytes(size)}")
    if budget.tokens:
        needed = budget.for_tokens(budget.tokens)
        lines.append(f"    {budget.tokens:,} tokens over all requests: {format_bytes(needed)}")
        if needed > budget.total:
            lines[-1] += f", which takes --state-budget {math.ceil(needed / 2**20)}"
    lines += plan.moved_state
    lines += _describe_overrides(plan)
    if budget.host:
        lines.append(f"Idle prefixes in host memory: at most {format_bytes(budget.host)}")
    parallel = plan.model.parallel
    lines.append(f"Requests: {parallel} at once, each of up to {budget.longest:,} tokens")
    return "\n".join(lines)


def _describe_overrides(plan: MemoryPlan) -> Iterator[str]:
    for override, device, weights in plan.overridden:
        count = f"{len(weights)} tensor{'s' * (len(weights) != 1)}"
        size = format_bytes(sum(weight.nbytes for weight in weights))
        yield f"Placed on {plan.devices[device].info.name} by {override.flag}: {count}, {size}"


def _describe_texts(plan: MemoryPlan) -> str:
    model = plan.model
    return f"Inputs: {model.parallel} at once, of up to {model.chunk:,} tokens together"


def _holdings(plan: MemoryPlan) -> dict[int, str]:
    """Each device's part of the model, in words and in the order of the layers."""
    holdings, done = {}, 0
    by_tensor = isinstance(plan.split, TensorParallel)
    for device, share in plan.shares.items():
        count = round(share * plan.model.graphs.architecture.layer_count)
        layers = f"layers {done} to {done + count - 1}" if count > 1 else f"layer {done}"
        holdings[device], done = f"{share:.0%} of each layer" if by_tensor else layers, done + count
    for device in (each.device for each in plan.overridden if each.weights):
        holdings.setdefault(device, "the tensors that are placed there")
    others = (at for at in range(len(plan.devices)) if at not in holdings)
    return holdings | dict.fromkeys(others, "what the others decline")
