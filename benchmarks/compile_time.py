"""Measure how the time to compile a graph grows with its matmuls, for graphs of several forms."""

import argparse
import time
from collections.abc import Callable

import numpy as np

from opdock import Graph, Pipeline, Scheduler, Split, Tensor, TensorParallel, Weight, ops
from opdock.dtypes import f32

WIDTH = 32


def weights(graph: Graph, count: int) -> list[Tensor]:
    data = np.eye(WIDTH, dtype=np.float32).view(np.uint8)
    made = (Weight.from_bytes(f"w{at}", f32, (WIDTH, WIDTH), data) for at in range(count))
    return list(map(graph.tensor, made))


def chain(count: int) -> Graph:
    """Each matmul reads the result of the last."""
    graph = Graph()
    x = graph.input("x", f32, (1, WIDTH))
    for weight in weights(graph, count):
        x = ops.matmul(x, weight)
    graph.output("y", x)
    return graph


def fan_out(count: int) -> Graph:
    """All the results are alive at once, and are then added up."""
    graph = Graph()
    x = graph.input("x", f32, (1, WIDTH))
    first, *rest = [ops.matmul(x, weight) for weight in weights(graph, count)]
    graph.output("y", sum(rest, first))
    return graph


def outputs(count: int) -> Graph:
    """Each matmul has an input and an output of its own."""
    graph = Graph()
    for at, weight in enumerate(weights(graph, count)):
        graph.output(f"y{at}", ops.matmul(graph.input(f"x{at}", f32, (1, WIDTH)), weight))
    return graph


def holes(count: int) -> Graph:
    """Every other result dies, and leaves a hole too small for those that come later."""
    graph = Graph()
    x = graph.input("x", f32, (8, WIDTH))
    each = weights(graph, count)
    small = [ops.matmul(x[:1], weight) for weight in each[: count // 2]]
    total = sum(small[2::2], small[0])
    large = [ops.matmul(x, weight) for weight in each[count // 2 :]]
    graph.output("y", sum([*large, *small[1::2]], total))
    return graph


def one_buffer(count: int) -> Graph:
    """Half of the matmuls each write a row of one temporary, and the rest read its two ends."""
    graph = Graph()
    x, rows = graph.input("x", f32, (1, WIDTH)), graph.empty(f32, (count // 2, WIDTH))
    for at, weight in enumerate(weights(graph, count // 2)):
        ops.matmul(x, weight, out=rows[at : at + 1])
    ends = rows.reshape(-1, 1)[:: count // 2 * WIDTH - 1]
    for at in range(count // 2):
        graph.output(f"y{at}", ops.matmul(x[:, :1], ends))
    return graph


def alternating(graph: Graph) -> Split:
    """Each weight is on another device than the last."""
    used = (t.storage for node in graph.nodes for t in node.inputs)
    homes = enumerate(storage for storage in used if isinstance(storage, Weight))
    return Pipeline([0, 1], [(weight, [at % 2]) for at, weight in homes])


FORMS = {form.__name__: form for form in (chain, fan_out, outputs, holes, one_buffer)}
SPLITS: dict[str, Callable[[Graph], Split]] = {
    "none": lambda _: Split(),
    "pipeline": alternating,
    "tensor": lambda _: TensorParallel([1, 1]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--matmuls", type=int, nargs="+", default=[4_000, 40_000])
    parser.add_argument("--forms", choices=FORMS, nargs="+", default=list(FORMS))
    parser.add_argument("--split", choices=SPLITS, default="none", help="over two of the device")
    args = parser.parse_args()
    devices = [args.device] * (1 if args.split == "none" else 2)
    for form in args.forms:
        for count in args.matmuls:
            graph = FORMS[form](count)
            with Scheduler(*devices, split=SPLITS[args.split](graph)) as scheduler:
                began = time.process_time()
                scheduler.compile(graph)
                seconds = time.process_time() - began
            each = 1e6 * seconds / count
            print(f"{form:10} {count:7,} matmuls {seconds:7.2f} s {each:6.0f} us each", flush=True)


if __name__ == "__main__":
    main()
