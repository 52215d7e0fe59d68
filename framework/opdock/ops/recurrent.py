"""Fused ops that carry a state from token to token, and keep it in slots that data names."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from opdock.dtypes import Array, f32, i32
from opdock.graph import Node
from opdock.ops.base import Known, Op, Table, rows_named
from opdock.ops.elementwise import binary, exp_ulps, unary, where
from opdock.ops.movement import copy, gather_rows, scatter_rows
from opdock.ops.reductions import matmul
from opdock.ops.sharding import ShardAxis, Sharding
from opdock.precision import Precision
from opdock.tensor import Tensor

CONTINUE = -1
_CHUNK = 128

_SLOTS = """
    slots: i32 [T, 2], as `(source, target)`. A source of -1 continues from the token before. Any
        other starts a run of tokens, from that slot of the table or, out of range, from zeros. The
        state after the token is stored in its target, if that is in range.

    So a snapshot, or the dropping of a rejected draft, is a choice of slots. The targets in range
    must differ, and none may be the source of another run than its own.
    """


class _Recurrence(Op):
    narrow_since = (1, 1)
    writes_tables = True

    def __init_subclass__(cls) -> None:
        # Python 3.13 strips a docstring's indent, and older ones keep it.
        cls.__doc__ = "\n".join(map(inspect.cleandoc, ((cls.__doc__ or "").rstrip(), _SLOTS)))

    def table_rows(self, call: Node, known: Known) -> int:
        """The slots that it reads, and those that it writes."""
        slots = call.inputs[-1]
        return sum(rows_named(call.tables[0], slots[:, column], known) for column in (0, 1))

    def _states(self, states: Table, slots: Tensor, tokens: int, *slot: int) -> tuple[Tensor, ...]:
        segments = self.table("states", states, f32, ranks=(3,))
        if segments[0].shape[1:] != slot:
            self.fail(f"each slot of states must be {list(slot)}, not those of {segments[0]}")
        if self.operand("slots", slots, i32).shape != (tokens, 2):
            self.fail(f"slots must be i32[{tokens}, 2], not {slots}")
        return segments


def _scan(
    states: Array,
    slots: Array,
    shape: tuple[int, ...],
    advance: Callable[[int, Array], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """The table and the outputs. `advance(token, state)` gives the next state and an output."""
    after, out, zeros = states.copy(), np.zeros(shape), np.zeros(states.shape[1:])
    state = zeros
    for token, (source, target) in enumerate(slots):
        if source != CONTINUE:
            state = states[source] if 0 <= source < len(states) else zeros
        state, out[token] = advance(token, state)
        if 0 <= target < len(states):
            after[target] = state
    return after, out


class CausalConv1d(_Recurrence):
    """`out[t, c]` is `weight[c]` dotted with channel c of the last W inputs, oldest first.

    states: f32 table [slots, W - 1, C], each the W - 1 inputs before the next, oldest first
    x, out: f32 [T, C]; weight: f32 [C, W]
    """

    name = "causal_conv1d"

    def __call__(
        self, states: Table, x: Tensor, weight: Tensor, slots: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        tokens, channels = self.operand("x", x, f32, ranks=(2,)).shape
        rows, taps = self.operand("weight", weight, f32, ranks=(2,)).shape
        if rows != channels or not taps:
            self.fail(f"weight {weight} needs a row of at least one tap for each channel of {x}")
        table = self._states(states, slots, tokens, taps - 1, channels)
        return self.emit([x, weight, slots], f32, x.shape, out, tables=[table])

    def reference(
        self, states: Array, x: Array, weight: Array, slots: Array
    ) -> tuple[Array, Array]:
        def advance(token: int, state: Array) -> tuple[Array, Array]:
            window = np.concatenate([state, x[token, None]])
            return window[1:], (window * weight.T).sum(axis=0)

        return _scan(states, slots, x.shape, advance)

    def bound(
        self, precision: Precision, states: Array, x: Array, weight: Array, slots: Array
    ) -> tuple[Array | float, Array]:
        def outputs(*operands: Array) -> Array:
            return self.reference(*operands, slots=slots)[1]  # type: ignore[misc]

        bound = precision.sum_error(weight.shape[1] + 1, outputs, states, x, weight)
        if not precision.rounds_operands:
            return 0.0, bound
        return precision.operand_error(self.reference(states, x, weight, slots)[0]), bound

    def decompose(
        self,
        states: Sequence[Tensor],
        x: Tensor,
        weight: Tensor,
        slots: Tensor,
        *,
        out: Tensor,
        **_: int,
    ) -> None:
        sources, targets, before = slots[:, 0], slots[:, 1], x.graph.arange(x.shape[0]) - 1
        continues = binary("eq", sources, CONTINUE)[:, None]
        columns = [[segment[:, at] for segment in states] for at in range(weight.shape[1] - 1)]
        # Each token's input from one step further back is the last token's, or else its slot's.
        window = [x]
        for column in reversed(columns):
            earlier = gather_rows(window[0], before)
            window.insert(0, where(continues, earlier, gather_rows(column, sources)))
        first, *rest = (inputs * weight[:, tap] for tap, inputs in enumerate(window))
        copy(sum(rest, first), out=out)
        for column, inputs in zip(columns, window[1:], strict=True):
            scatter_rows(column, targets, inputs)

    def flops(self, call: Node, known: Known) -> int:
        return 2 * call.outputs[0].size * call.inputs[1].shape[1]

    def sharding(self, axis: int, /, *_: Any) -> Sharding:
        """Shard by channels."""
        return Sharding([2, 1, 0, None], 1)


class GatedDelta(_Recurrence):
    """The gated delta rule, token by token, with a state S [D, E] for each value head.

    `S *= exp(decay)`, then `S += outer(k, beta * (v - k @ S))`, and `out = q @ S`. Value head `h`
    reads key head `h // (H / G)` if `heads` is `grouped`, and `h % G` if it is `interleaved`.

    states: f32 table [slots, H * D, E]
    q, k: f32 [T, G, D]; v, out: f32 [T, H, E]; decay, beta: f32 [T, H]
    """

    name = "gated_delta"
    orders = ("grouped", "interleaved")
    choices: ClassVar = {"heads": orders}

    def __call__(
        self,
        states: Table,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decay: Tensor,
        beta: Tensor,
        slots: Tensor,
        *,
        heads: str = "grouped",
        out: Tensor | None = None,
    ) -> Tensor:
        tokens, groups, width = self.operand("q", q, f32, ranks=(3,)).shape
        _, count, value_width = self.operand("v", v, f32, ranks=(3,)).shape
        shapes = {
            "k": (k, q.shape),
            "decay": (decay, (tokens, count)),
            "beta": (beta, (tokens, count)),
        }
        for name, (operand, shape) in (shapes | {"v": (v, (tokens, count, value_width))}).items():
            if self.operand(name, operand, f32).shape != shape:
                self.fail(f"{name} must be f32{list(shape)} beside q {q}, not {operand}")
        if not groups or count % groups:
            self.fail(f"the heads of v {v} must be a multiple of those of q {q}")
        table = self._states(states, slots, tokens, count * width, value_width)
        heads = self.choice("heads", heads, self.orders)
        return self.emit(
            [q, k, v, decay, beta, slots], f32, v.shape, out, tables=[table], heads=heads
        )

    def reference(self, states: Array, *inputs: Array, heads: str) -> tuple[Array, Array]:
        q, k, v, decay, beta = _by_value_head(*inputs[:-1], heads=heads)

        def advance(t: int, flat: Array) -> tuple[Array, Array]:
            state = flat.reshape(v.shape[1], q.shape[3], v.shape[3]) * np.exp(decay[t])
            state = state + k[t].mT * (beta[t] * (v[t] - k[t] @ state))
            return state.reshape(flat.shape), (q[t] @ state)[:, 0]

        return _scan(states, inputs[-1], inputs[2].shape, advance)

    def bound(
        self, precision: Precision, states: Array, *inputs: Array, heads: str
    ) -> tuple[Array, Array]:
        """The error of each column of S is carried as a 2-norm, which a stable update cannot grow.

        A bound on each element apart would double with every token.
        """
        q, k, v, decay, beta = _by_value_head(*inputs[:-1], heads=heads)
        shape, ulp, tiny = (v.shape[1], q.shape[3], v.shape[3]), precision.ulp, precision.tiny
        moved_k, moved_v, moved_decay, moved_beta = map(
            precision.operand_error, (k, v, decay, beta)
        )
        of_decay = np.exp(decay) * np.expm1(moved_decay)
        of_decay += precision.function_error("exp", np.exp(decay + moved_decay)) + tiny

        def norm(x: Array, axis: int) -> Array:
            return np.sqrt((x * x).sum(axis, keepdims=True))  # type: ignore[no-any-return]

        def advance(t: int, both: Array) -> tuple[Array, Array]:
            (old, errors), kept = both.reshape(2, *shape), np.exp(decay[t])
            state, error = old * kept, errors.max(axis=1, keepdims=True, initial=0) * kept
            # A chunked kernel takes each decay as a difference of running sums.
            running = abs(decay[max(0, t - _CHUNK) : t + 1]).sum(axis=0)
            error += ((exp_ulps(running) + 1) * ulp * kept + of_decay[t]) * norm(old, 1)
            size, recalled = abs(state) + error, k[t] @ state
            missing = abs(v[t]) + abs(recalled) + norm(k[t], 2) * error
            change = abs(beta[t]) * missing
            delta_error = abs(beta[t]) * precision.product_error(k[t], size.mT)
            delta_error += precision.roundings(4) * change
            state = state + k[t].mT * (beta[t] * (v[t] - recalled))
            error *= np.maximum(1, abs(1 - beta[t] * norm(k[t], 2) ** 2))
            if precision.rounds_operands:
                delta_error += abs(beta[t]) * moved_v[t] + moved_beta[t] * (missing + moved_v[t])
                error += norm(moved_k[t], 2) * (change + delta_error)
                error += norm(precision.operand_error(old), 1) * kept
            error += norm(k[t], 2) * (delta_error + tiny) + ulp * norm(state, 1)
            error += 2 * shape[1] * tiny
            total = norm(q[t], 2) * error + precision.product_error(q[t], (abs(state) + error).mT)
            return np.stack([state, np.broadcast_to(error, shape)]).reshape(both.shape), total[:, 0]

        both = np.stack([states, np.zeros_like(states)], axis=1)
        after, out = _scan(both, inputs[-1], inputs[2].shape, advance)
        return after[:, 1], out

    def decompose(
        self, states: Sequence[Tensor], *inputs: Tensor, heads: str, out: Tensor, **_: int
    ) -> None:
        """It makes ten calls for each token. No temporary is larger than one slot."""
        q, k, v, decay, beta, slots = inputs
        (tokens, count, value_width), (groups, width) = v.shape, q.shape[1:]
        # The value heads as two axes, over one of which the key heads broadcast.
        grouped = heads == "grouped"
        grid = (groups, count // groups) if grouped else (count // groups, groups)
        keys = (groups, 1, 1, width) if grouped else (1, groups, 1, width)
        kept, continues = unary("exp", decay), binary("eq", slots[:, 0], CONTINUE)
        state = q.graph.constant(0.0)
        for t in range(tokens):
            key, now = k[t].reshape(*keys), slice(t, t + 1)
            stored = gather_rows(states, slots[now, 0]).reshape(*grid, width, value_width)
            state = where(continues[now], state, stored) * kept[t].reshape(*grid, 1, 1)
            delta = v[t].reshape(*grid, 1, value_width) - matmul(key, state.transpose(0, 1, 3, 2))
            state = state + key.transpose(0, 1, 3, 2) * (delta * beta[t].reshape(*grid, 1, 1))
            result = out[t].reshape(*grid, 1, value_width)
            matmul(q[t].reshape(*keys), state.transpose(0, 1, 3, 2), out=result)
            scatter_rows(states, slots[now, 1], state.reshape(1, count * width, value_width))

    def flops(self, call: Node, known: Known) -> int:
        """For each token, an element of S takes a multiplication and three multiply-adds."""
        return 7 * call.outputs[0].size * call.inputs[0].shape[2]

    def sharding(self, axis: int, /, states: object, *inputs: Tensor, heads: str) -> Sharding:
        """Shard by value heads. Those that read one key head stay together."""
        (_, groups, width), count = inputs[0].shape, inputs[2].shape[1]
        grouped = heads == "grouped"
        key = ShardAxis(1, group=count // groups) if grouped else ShardAxis(1, period=groups)
        return Sharding([ShardAxis(1, size=width), key, key, 1, 1, 1, None], 1)


def _by_value_head(
    q: Array, k: Array, v: Array, decay: Array, beta: Array, *, heads: str
) -> tuple[Array, ...]:
    """Each as `[T, H, 1, size]`: one row for each value head."""
    head, groups = np.arange(v.shape[1]), q.shape[1]
    key = head * groups // max(1, len(head)) if heads == "grouped" else head % groups
    return tuple(
        x[:, :, None] for x in (q[:, key], k[:, key], v, decay[..., None], beta[..., None])
    )


causal_conv1d = CausalConv1d()
gated_delta = GatedDelta()
