"""The second step of loading: decide how the devices share a model, and whether it fits."""

import bisect
import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from opdock import (
    FallbackWarning,
    InputError,
    OutOfMemoryError,
    Split,
    State,
    TensorParallel,
    Weight,
)
from opdock.backend import Device
from opdock_llm.modeling.cache_layout import KeyValueLayout
from opdock_llm.planning.balancing import Sizer, balanced
from opdock_llm.planning.companions import draft_sizer, drafter_needs, plan_tower
from opdock_llm.planning.fixed_shapes import batch_sizes
from opdock_llm.planning.limits import Limits
from opdock_llm.planning.memory_plan import MemoryPlan
from opdock_llm.planning.overrides import overridden
from opdock_llm.planning.parts import ModelParts
from opdock_llm.planning.placement import HOSTS, Placement, is_host, sharers
from opdock_llm.planning.sections import Sections
from opdock_llm.planning.sizing import TextSizer, room_for_logits
from opdock_llm.planning.steps import StepGraphs

LEAST_CONTEXT = 4096
"""With no context asked for, layers move to the CPU until there is room for this many tokens."""

_FULLNESS = (0.95, 0.9, 0.8, 0.65, 0.5, 0.25, 0.0)
"""How full of layers to make the devices, in turn. Only a candidate shows what else they need."""
_LEVELS = 16
"""Free memory is told apart to one part in this many, so that like devices get like shares."""


def plan_memory(
    parts: ModelParts,
    devices: Sequence[Device],
    fallbacks: Sequence[Device],
    limits: Limits,
    placement: Placement,
) -> MemoryPlan:
    """A plan that fits, or an `OutOfMemoryError` with the numbers.

    `devices` share the model, and `fallbacks` take what those decline or have no room for. All
    are only asked what they support and how much is free.
    """
    plan = _Search(parts, (*devices, *fallbacks), len(devices), limits).plan(placement)
    if plan.moved_state and not any(info.accelerator for info in plan.holders):
        warnings.warn("\n".join(plan.moved_state), FallbackWarning, stacklevel=2)
    for flag in (each.override.flag for each in plan.overridden if not each.weights):
        warnings.warn(f"{flag} has no effect, as it finds no tensor to move", stacklevel=2)
    return plan


class _Search:
    """Tries candidate plans until one fits. The user chose the first `named` of the devices."""

    def __init__(
        self, parts: ModelParts, devices: Sequence[Device], named: int, limits: Limits
    ) -> None:
        self._parts, self._limits, architecture = parts, limits, parts.architecture
        self._infos = [device.info for device in devices]
        self._text = TextSizer(
            parts, devices, self._infos, limits, plan_tower(parts, devices, limits)
        )
        self._named, self._layers = range(named), max(1, architecture.layer_count)
        self._context = min(LEAST_CONTEXT, architecture.context_length, limits.context or 1 << 62)
        hosts = (at for at, info in enumerate(self._infos) if is_host(info))
        self._host = min(hosts, key=lambda at: HOSTS.index(self._infos[at].name), default=None)
        """The device of the layers that are not offloaded."""
        self._drafter_bytes = [0] * len(devices)
        """What drafting takes on each device, once a candidate has shown that."""
        self._overridden: dict[Weight, int] = {}

    def plan(self, placement: Placement) -> MemoryPlan:
        if not (overrides := placement.overrides):
            return self._shared(placement)
        weights, names = self._sections(self._text.graphs({0: 1.0})).movable, self._parts.gguf_names
        found = overridden(overrides, weights, names, self._infos, self._host)
        self._overridden = {weight: each.device for each in found for weight in each.weights}
        return replace(self._shared(placement), overridden=found)

    def _shared(self, placement: Placement) -> MemoryPlan:
        shares = placement.shares
        if shares and len(shares) != len(self._named):
            names = ", ".join(self._infos[at].name for at in self._named)
            raise InputError(
                f"--tensor-split has {len(shares)} share{'s' * (len(shares) > 1)}, "
                f"but needs one for each of the {len(self._named)} devices: {names}"
            )
        if placement.split_mode == "none":
            shares = (1.0,)
        asked = dict(enumerate(shares)) if shares else None
        usual = list(self._named) if placement.by_tensor else self._for_layers()
        devices = [at for at, share in asked.items() if share] if asked else usual
        on_host = all(is_host(self._infos[at]) for at in devices)
        kept = 0
        if isinstance(placement.gpu_layers, int) and not on_host and self._host is not None:
            kept = max(0, self._layers - placement.gpu_layers)
        if placement.by_tensor and len(devices) > 1:
            if kept:
                raise InputError(
                    f"-ngl {placement.gpu_layers} leaves {kept} of {self._layers} layers on the "
                    "CPU, but --split-mode tensor cuts every layer; give all, or split by layer"
                )
            return self._by_tensor(devices, asked)
        if asked and len(asked) > 1:
            edges = itertools.accumulate(asked[at] for at in devices)
            stops = [round(edge * (self._layers - kept)) for edge in edges]
            return self._by_layer(
                kept, devices, [b - a for a, b in itertools.pairwise([0, *stops])]
            )
        if len(devices) == 1 and on_host:
            return self._by_layer(0, devices, [self._layers])
        size = self._sizer(devices)
        if placement.gpu_layers == "auto" and self._limits.fit and not on_host:
            return self._fitted(devices, size)
        return self._by_bytes(kept, devices, size)

    def _for_layers(self) -> list[int]:
        """A CPU that is named beside a GPU or an accelerator only takes what that one leaves."""
        named = (self._infos[at] for at in self._named)
        gpus = any(info.accelerator or info.kind in ("gpu", "integrated") for info in named)
        return [at for at in self._named if not (gpus and is_host(self._infos[at]))]

    def _by_tensor(self, devices: Sequence[int], asked: Mapping[int, float] | None) -> MemoryPlan:
        def trial(weights: Mapping[int, float]) -> MemoryPlan:
            shares = {at: weights[at] / sum(weights.values()) for at in devices}
            every = [shares.get(at, 0) for at in self._named]
            return self._candidate(
                shares, lambda _: TensorParallel(every, self._overridden.items())
            )

        for at in (at for at in devices if self._infos[at].accelerator):
            if reason := next((home.reason for home in self._text.homes(at) if home.reason), None):
                raise InputError(
                    f"--split-mode tensor gives each device a part of the sequence state, "
                    f"but {reason}; split by layer"
                )
        self._text = replace(self._text, moves_state=False)
        if asked:
            return trial(asked)
        free = self._free(devices)
        with contextlib.suppress(OutOfMemoryError):
            return trial(
                {at: max(1, round(_LEVELS * n / max(free.values()))) for at, n in free.items()}
            )
        return trial(free)

    def _by_layer(self, kept: int, devices: Sequence[int], counts: Sequence[int]) -> MemoryPlan:
        """The first `kept` layers are the host's, as is usual, and the devices have the rest."""
        order = [] if self._host is None else [self._host] * kept
        order += (at for at, count in zip(devices, counts, strict=True) for _ in range(count))
        owners = sorted(order, key=order.index)
        shares = {at: owners.count(at) / len(owners) for at in dict.fromkeys(owners)}

        def split(graphs: StepGraphs) -> Split:
            pools = {name: at for at, pool in enumerate(graphs.cache.pools) for name in pool.rows}

            def keeper(state: State, owner: int) -> int:
                if state.name not in pools:  # It is a vision tower's.
                    return owner
                return self._text.homes(owner)[pools[state.name]].device

            if not any([*owners, *self._overridden.values()]):
                return Split()
            return self._sections(graphs).pipeline(owners, keeper, self._overridden)

        return self._candidate(shares, split)

    def _by_bytes(self, kept: int, devices: Sequence[int], size: Sizer) -> MemoryPlan:
        """Balance the layers by their bytes, and again if the drafter turns out to move one."""

        def counts() -> list[int]:
            return self._balanced(devices, size)[kept][1]

        first = counts()
        try:
            plan = self._by_layer(kept, devices, first)
            if counts() == first:
                return plan
        except OutOfMemoryError:
            if counts() == first:
                raise
        return self._by_layer(kept, devices, counts())

    def _fitted(self, devices: Sequence[int], size: Sizer) -> MemoryPlan:
        """The plan with the fewest layers on the host that leaves room for a useful context."""
        trials: dict[int, MemoryPlan | OutOfMemoryError] = {}

        def room(kept: int) -> tuple[int, int]:
            """The context, up to the one that is wanted, and the chunk of such a candidate."""
            if kept not in trials:
                try:
                    trials[kept] = self._by_bytes(kept, devices, size)
                except OutOfMemoryError as error:
                    trials[kept] = error
            if not isinstance(plan := trials[kept], MemoryPlan):
                return 0, 0
            if self._limits.state_budget is not None:
                return self._context, plan.model.chunk
            return min(plan.model.budget.longest, self._context), plan.model.chunk

        # Among fixed shapes, the chunk below a device's usual one may be a single token.
        sizes = batch_sizes(self._infos[at] for at in devices)
        useful = min((n for n in sizes if 1 < n <= self._limits.chunk), default=0)
        offloads = self._offloads(devices, size)
        kept = next((n for n in offloads if room(n) >= (self._context, useful)), None)
        if kept is None:
            kept = max(trials, key=lambda n: room(n)[0])
        else:  # Fewer may do too, but a layer is not worth much shorter chunks.
            fewest = max((n + 1 for n in trials if n < kept), default=0)
            enough = self._context, max(useful, room(kept)[1] // 2)
            kept = bisect.bisect_left(range(kept), enough, fewest, key=room)
        if isinstance(plan := trials[kept], OutOfMemoryError):
            raise plan
        if kept and self._host is not None:
            self._warn(kept, devices, self._host)
        return plan

    def _warn(self, kept: int, devices: Sequence[int], host: int) -> None:
        fitted, tokens = self._layers - kept, self._limits.context or self._context
        some = f"only {fitted} of {self._layers} layers fit" if fitted else "no layer fits"
        names = ", ".join(self._infos[at].name for at in devices)
        warnings.warn(
            f"{some} {names} beside {tokens:,} tokens of context, so {kept} run{'s' * (kept == 1)} "
            f"on {self._infos[host].name}; `opdock plan` shows what takes the room, and a smaller "
            "-c frees some",
            stacklevel=2,
        )

    def _offloads(self, devices: Sequence[int], size: Sizer) -> Iterator[int]:
        """Rising numbers of layers to keep on the host."""
        yield 0
        for most in _FULLNESS if self._host is not None else ():
            options = self._balanced(devices, size)
            yield next(kept for kept, (fullness, _) in enumerate(options) if fullness <= most)

    def _balanced(self, devices: Sequence[int], size: Sizer) -> list[tuple[float, list[int]]]:
        tower = self._text.tower
        taken = list(self._drafter_bytes)
        for weight, at in self._overridden.items():
            taken[at] += weight.nbytes
        rooms = [
            free - taken[at] - (tower.memory[at] if tower else 0)
            for at, free in self._free(devices).items()
        ]
        return balanced(size, self._layers, rooms)

    def _free(self, devices: Sequence[int]) -> dict[int, int]:
        """Each one's free memory, or its equal part of what several of them share."""
        infos = [self._infos[at] for at in devices]
        parts = (x.free_memory // len(sharers(infos, at)) for at, x in enumerate(infos))
        return {at: max(1, part) for at, part in zip(devices, parts, strict=True)}

    def _sizer(self, devices: Sequence[int]) -> Sizer:
        shares, last = {devices[0]: 1.0}, self._infos[devices[-1]]
        graphs = self._text.graphs(shares)
        budget, tables = self._text.estimate(graphs.cache, shares), {}
        for index, pool in enumerate(graphs.cache.pools):
            if all(self._text.homes(at)[index].device != at for at in devices):
                continue
            pages = budget.pages(pool, budget.tokens) if budget.tokens else pool.peak(self._context)
            for name, size in zip(pool.rows, pool.table_page_bytes, strict=True):
                tables[pool.segment(name, 0)] = size * pages

        def bytes_of(storage: Weight | State) -> int:
            if isinstance(storage, State):
                return tables.get(storage, 0)
            return 0 if storage in self._overridden else storage.nbytes

        row = 4 * self._parts.architecture.vocab_size
        rows = self._text.logit_rows(self._limits.chunk, last.max_buffer)
        logits = room_for_logits(row, rows, self._limits.parallel, last.free_memory)
        return self._sections(graphs).sizer(bytes_of, logits)

    def _sections(self, graphs: StepGraphs) -> Sections:
        """A step of one token uses every weight and table."""
        return Sections.of(graphs.graph(graphs.prefill_shape(1, 1)), self._layers)

    def _candidate(
        self, shares: Mapping[int, float], split_for: Callable[[StepGraphs], Split]
    ) -> MemoryPlan:
        graphs = self._text.graphs(shares)
        plan = self._sized(replace(graphs, split=split_for(graphs)), shares)
        if not graphs.fixed_pools:
            return plan
        model, draft = self._text.fix(plan.model, split_for), plan.draft_model
        split = model.graphs.split
        if draft:
            draft = draft_sizer(self._text, draft.budget.limits).fix(draft, lambda _: split)
        return replace(plan, split=split, model=model, draft_model=draft)

    def _moved_state(self, graphs: StepGraphs, owners: Iterable[int]) -> Iterator[str]:
        for owner in owners:
            for pool, home in zip(graphs.cache.pools, self._text.homes(owner), strict=True):
                if home.reason:
                    kind = "KV cache" if isinstance(pool, KeyValueLayout) else "recurrent state"
                    mine, keeper = (self._infos[at].name for at in (owner, home.device))
                    yield f"The {kind} of the layers on {mine} is on {keeper}, as {home.reason}"

    def _sized(self, graphs: StepGraphs, shares: Mapping[int, float]) -> MemoryPlan:
        text, drafting = self._text, self._parts.drafting
        model, moved = text.plan(graphs), tuple(dict.fromkeys(self._moved_state(graphs, shares)))
        plan = MemoryPlan(
            text.devices, graphs.split, shares, model, tower=text.tower, moved_state=moved
        )
        if not drafting.ngram and not self._parts.drafter:
            return plan
        try:
            needs = drafter_needs(text, model, shares)
            if not any(self._drafter_bytes):
                self._drafter_bytes = [sum(sizes.values()) for sizes in needs.reserved]
            model = replace(text, limits=needs.target_limits).beside(model, needs.reserved)
        except OutOfMemoryError as error:
            drafter = "drafting" if drafting.model is None else f"the drafter {drafting.model}"
            raise OutOfMemoryError(f"with {drafter}, {error}") from None
        return replace(plan, model=model, draft_model=needs.draft_model, draft_rows=needs.rows)
