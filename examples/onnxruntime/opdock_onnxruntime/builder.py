"""Writes an ONNX graph as expressions: `g.Add(x, g.Neg(y))` adds two nodes, and names the sum."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from opdock import DType, dtypes

Name: TypeAlias = str
Operand: TypeAlias = Name | int | float | Sequence[int]
"""A number or a list of numbers stands for a constant, of f32 or of i64."""

F32, I32, I64, BOOL = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL
TYPES = {dtypes.f32: F32, dtypes.f16: TensorProto.FLOAT16, dtypes.i32: I32}

_OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
_IR_VERSION = 11


class Builder:
    def __init__(self) -> None:
        self._graph = self._scope = GraphProto(name="program")
        self._names = map("t{}".format, itertools.count())
        self._inputs: set[Name] = set()
        self._constants: dict[str, Name] = {}

    def __getattr__(self, op: str) -> Callable[..., Name]:
        """Adds a node of this op, which has one output."""
        return lambda *inputs, **attrs: self.node(op, inputs, 1, **attrs)[0]

    def node(self, op: str, inputs: Sequence[Operand], outputs: int, **attrs: Any) -> list[Name]:
        names = list(itertools.islice(self._names, outputs))
        self._scope.node.append(helper.make_node(op, [*map(self._name, inputs)], names, **attrs))
        return names

    def input(self, name: Name, dtype: DType, shape: Sequence[int]) -> Name:
        if name not in self._inputs:
            self._inputs.add(name)
            self._graph.input.append(helper.make_tensor_value_info(name, TYPES[dtype], shape))
        return name

    def output(self, name: Name, x: Name) -> None:
        self._graph.node.append(helper.make_node("Identity", [x], [name]))
        self._graph.output.add(name=name)

    def full(self, shape: Operand, value: float, type_: int = F32) -> Name:
        return self.Expand(self.Cast(value, to=type_), shape)

    def matmul(self, a: Name, b: Name, scale: float = 1.0) -> Name:
        """`scale * a @ b.mT`, with no copy of `b`."""
        return self.FusedMatMul(a, b, transB=1, alpha=scale, domain="com.microsoft")

    def within(self, x: Name, start: Operand, stop: Operand) -> Name:
        return self.And(self.LessOrEqual(start, x), self.Less(x, stop))

    def positions(self, mask: Name) -> Name:
        """The indices at which a vector is true."""
        return self.Squeeze(self.NonZero(mask), [0])

    def put(self, x: Name, positions: Name, rows: Name) -> Name:
        """`x` with `x[positions] = rows`."""
        return self.ScatterND(x, self.Unsqueeze(positions, [1]), rows)

    def loop(self, count: Name, body: Callable[..., Sequence[Name]], *starts: Name) -> list[Name]:
        """The f32 tensors `starts`, after `xs = body(index, *xs)` for each index below `count`."""
        index, going, goes_on, *xs = itertools.islice(self._names, 3 + len(starts))
        outer, self._scope = self._scope, GraphProto(name=index)
        declare = helper.make_tensor_value_info
        self._scope.input.extend([declare(index, I64, []), declare(going, BOOL, [])])
        self._scope.input.extend(declare(x, F32, None) for x in xs)
        self._scope.node.append(helper.make_node("Identity", [going], [goes_on]))
        results = [declare(x, F32, None) for x in body(index, *xs)]
        self._scope.output.extend([declare(goes_on, BOOL, []), *results])
        inner, self._scope = self._scope, outer
        return self.node("Loop", [count, "", *starts], len(starts), body=inner)

    def model(self) -> bytes:
        """The model, or nothing if it has no output."""
        model = helper.make_model(self._graph, opset_imports=_OPSETS, ir_version=_IR_VERSION)
        return model.SerializeToString() if self._graph.output else b""

    def _name(self, x: Operand) -> Name:
        if isinstance(x, str):
            return x
        if (key := repr(x)) not in self._constants:
            array = np.array(x, np.float32 if isinstance(x, float) else np.int64)
            self._constants[key] = name = next(self._names)
            self._graph.initializer.append(numpy_helper.from_array(array, name))
        return self._constants[key]
