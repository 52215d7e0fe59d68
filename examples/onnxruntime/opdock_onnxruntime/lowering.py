"""Each op as ONNX nodes, and a graph of steps as an ONNX model."""

import json
from collections.abc import Callable
from math import inf

from opdock.backend import Dataflow, Step
from opdock_onnxruntime.builder import BOOL, F32, I32, I64, TYPES, Builder, Name
from opdock_onnxruntime.values import Table, Values

LOWERINGS: dict[str, Callable[..., Name | list[Name]]] = {}
"""Each takes the builder, its step, and that step's tables, inputs and attributes.

An op that writes a table gives the i64 ids of its rows and their values, and then its outputs.
"""


def to_onnx(flow: Dataflow) -> bytes:
    """A model whose outputs are the writes to the values that outlive it."""
    g = Builder()
    values = Values(g, flow)
    for at, step in enumerate(flow):
        results = _lower(g, values, step)
        if any(flow.value(view).live_out for view in step.writes):
            for index, result in enumerate(results):
                g.output(json.dumps([at, index]), result)
    return g.model()


def _lower(g: Builder, values: Values, step: Step) -> list[Name]:
    """The step's results, in the types in which they are stored."""
    scattered = []
    if any(all(0 in view.shape for view in operand) for operand in step.operands):
        # It is a sum or a maximum of nothing, or it gathers or scatters nothing.
        fill = -inf if step.attrs.get("kind") == "max" else 0.0
        outputs = [g.full(out.shape, fill, TYPES[out.dtype]) for out in step.outputs]
    else:
        operands = *map(values.table, step.tables), *map(values.read, step.inputs)
        result = LOWERINGS[step.op.name](g, step, *operands, **step.attrs)
        outputs = result if isinstance(result, list) else [result]
        if step.op.writes_tables:
            ids, rows, *outputs = outputs
            scattered = [ids, values.scatter(step.tables[0], ids, rows)]
    return scattered + [
        values.write(view, x) for view, x in zip(step.outputs, outputs, strict=True)
    ]


def lowering(function: Callable[..., Name | list[Name]]) -> Callable[..., Name | list[Name]]:
    """Makes a function the lowering of the op that it is named for."""
    LOWERINGS[function.__name__] = function
    return function


# The primitives, which every full device must have.


@lowering
def copy(g: Builder, step: Step, x: Name) -> Name:
    return x if step.inputs[0].dtype is step.outputs[0].dtype else g.Cast(x, to=F32)


@lowering
def gather_rows(g: Builder, step: Step, table: Table, ids: Name) -> Name:
    return table.rows(g.Cast(ids, to=I64))


@lowering
def scatter_rows(g: Builder, step: Step, table: Table, ids: Name, rows: Name) -> list[Name]:
    return [g.Cast(ids, to=I64), rows]


@lowering
def unary(g: Builder, step: Step, x: Name, kind: str) -> Name:
    return _function(g, kind, x)


def _function(g: Builder, kind: str, x: Name) -> Name:
    match kind:
        case "rsqrt":
            return g.Div(1.0, g.Sqrt(x))
        case "silu":
            return g.Mul(x, g.Sigmoid(x))
        case "gelu":
            return g.Gelu(x, approximate="tanh")
    return g.node(kind.capitalize(), [x], 1)[0]


@lowering
def binary(g: Builder, step: Step, a: Name, b: Name, kind: str) -> Name:
    if comparison := {"eq": g.Equal, "lt": g.Less, "le": g.LessOrEqual}.get(kind):
        return g.Cast(comparison(a, b), to=I32)
    return g.node(kind.capitalize(), [a, b], 1)[0]


@lowering
def where(g: Builder, step: Step, condition: Name, a: Name, b: Name) -> Name:
    return g.Where(g.Cast(condition, to=BOOL), a, b)


@lowering
def reduce(g: Builder, step: Step, x: Name, kind: str) -> Name:
    return g.ReduceSum(x, [-1]) if kind == "sum" else g.ReduceMax(x, [-1])


@lowering
def matmul(g: Builder, step: Step, a: Name, b: Name) -> Name:
    return g.matmul(a, b)


@lowering
def top_k(g: Builder, step: Step, x: Name, k: int) -> list[Name]:
    largest, indices = g.node("TopK", [g.Where(g.IsNaN(x), -inf, x), [k]], 2)
    return [largest, g.Cast(indices, to=I32)]


# Fused ops. The core decomposes those that are not here.


@lowering
def rms_norm(g: Builder, step: Step, x: Name, weight: Name, eps: float) -> Name:
    return g.RMSNormalization(x, weight, epsilon=eps)


@lowering
def layer_norm(g: Builder, step: Step, x: Name, weight: Name, bias: Name, eps: float) -> Name:
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    return g.Add(g.RMSNormalization(centred, weight, epsilon=eps), bias)


@lowering
def softmax(g: Builder, step: Step, x: Name) -> Name:
    return g.Where(g.Equal(x, -inf), 0.0, g.Softmax(x))  # A wholly masked row would be NaN.


@lowering
def glu(g: Builder, step: Step, gate: Name, up: Name, kind: str) -> Name:
    return g.Mul(_function(g, kind, gate), up)


@lowering
def rope(g: Builder, step: Step, x: Name, cos: Name, sin: Name, pairs: str) -> Name:
    """Each token is a batch of one position: `[T, H, 1, D]`, with angles of `[T, 1, R]`."""
    rotated = g.RotaryEmbedding(
        g.Unsqueeze(x, [2]),
        g.Unsqueeze(cos, [1]),
        g.Unsqueeze(sin, [1]),
        interleaved=int(pairs == "adjacent"),
        rotary_embedding_dim=2 * step.inputs[1].shape[1],
    )
    return g.Squeeze(rotated, [2])


@lowering
def attention(
    g: Builder,
    step: Step,
    keys: Table,
    values: Table,
    q: Name,
    pages: Name,
    spans: Name,
    page_size: int,
    scale: float,
    softcap: float,
) -> Name:
    """A loop over the sequences. Each gathers just the positions that its queries span."""
    (_, heads, width), (rows, columns), _ = (view.shape for view in step.inputs)
    groups, shape = step.tables[0][0].shape[1], step.outputs[0].shape
    pages, spans = g.Cast(pages, to=I64), g.Cast(spans, to=I64)
    owners = g.Gather(spans, 0, axis=1)
    starts, stops = (g.Clip(g.Gather(spans, at, axis=1), 0, columns * page_size) for at in (1, 2))
    live = g.And(g.within(owners, 0, rows), g.Less(starts, stops))
    sequences = g.Unique(g.Gather(owners, g.positions(live)))

    def attend(index: Name, out: Name) -> list[Name]:
        sequence = g.Gather(sequences, index)
        tokens = g.positions(g.And(live, g.Equal(owners, sequence)))  # [t]
        start, stop = (g.Unsqueeze(g.Gather(x, tokens), [1]) for x in (starts, stops))
        places = g.Range(g.ReduceMin(start, keepdims=0), g.ReduceMax(stop, keepdims=0), 1)  # [n]
        page = g.Gather(g.Gather(pages, sequence), g.Div(places, page_size))
        cells = g.Add(g.Mul(page, page_size), g.Mod(places, page_size))
        seen = g.And(g.within(places, start, stop), g.within(cells, 0, keys.length))  # [t, n]

        # k and v are [G, 1, n, D or E], and the queries [G, H / G, t, D].
        k, v = (
            g.Unsqueeze(g.Transpose(x.rows(cells), perm=[1, 0, 2]), [1]) for x in (keys, values)
        )
        queries = g.Reshape(g.Gather(q, tokens), [-1, groups, heads // groups, width])
        scores = g.matmul(g.Transpose(queries, perm=[1, 2, 0, 3]), k, scale)
        if softcap:
            scores = g.Mul(g.Tanh(g.Div(scores, softcap)), softcap)
        weights = g.Where(seen, g.Softmax(g.Where(seen, scores, -inf)), 0.0)
        # A weight of zero does not mask a NaN or an infinity.
        mixed = g.MatMul(weights, g.Where(g.Less(g.Abs(v), inf), v, 0.0))
        mixed = g.Reshape(g.Transpose(mixed, perm=[2, 0, 1, 3]), [-1, *shape[1:]])
        return [g.put(out, tokens, mixed)]

    return g.loop(g.Size(sequences), attend, g.full(shape, 0.0))[0]


@lowering
def gated_delta(g: Builder, step: Step, states: Table, *inputs: Name, heads: str) -> list[Name]:
    """A loop over the tokens. Decomposed, each token would add some hundred nodes."""
    (_, groups, width), (_, count, value_width) = step.inputs[0].shape, step.inputs[2].shape
    q, k, v, decay, beta, slots = inputs
    keys = [h * groups // count if heads == "grouped" else h % groups for h in range(count)]
    q, k, v = (g.Unsqueeze(x, [2]) for x in (*(g.Gather(x, keys, axis=1) for x in (q, k)), v))
    kept, beta = (g.Unsqueeze(x, [2, 3]) for x in (g.Exp(decay), beta))
    sources, targets = (g.Gather(g.Cast(slots, to=I64), at, axis=1) for at in (0, 1))
    begins, stores = g.Not(g.Equal(sources, -1)), g.within(targets, 0, states.length)
    # The state that each run starts from. The first is zeros, for tokens before any run.
    firsts = states.rows(g.Concat([-1], g.Gather(sources, g.positions(begins)), axis=0))
    firsts = g.Reshape(firsts, [-1, count, width, value_width])
    runs = g.CumSum(g.Cast(begins, to=I64), 0)

    def advance(t: Name, state: Name, saved: Name, out: Name) -> list[Name]:
        key, query, value = (g.Gather(x, t) for x in (k, q, v))  # Each is [H, 1, D or E].
        state = g.Where(g.Gather(begins, t), g.Gather(firsts, g.Gather(runs, t)), state)
        state = g.Mul(state, g.Gather(kept, t))
        delta = g.Mul(g.Sub(value, g.MatMul(key, state)), g.Gather(beta, t))
        state = g.Add(state, g.Mul(g.Transpose(key, perm=[0, 2, 1]), delta))
        row = g.Reshape(state, [1, count * width, value_width])
        row = g.Compress(row, g.Unsqueeze(g.Gather(stores, t), [0]), axis=0)
        result = g.Reshape(g.MatMul(query, state), [1, count, value_width])
        return [state, g.Concat(saved, row, axis=0), g.Concat(out, result, axis=0)]

    empty = (g.full([0, rows, value_width], 0.0) for rows in (count * width, count))
    _, saved, out = g.loop(g.Size(sources), advance, g.Gather(firsts, 0), *empty)
    return [g.Gather(targets, g.positions(stores)), saved, out]
