"""What every op declares, and the checks that the declarations share."""

from __future__ import annotations

import inspect
import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np

from opdock.dtypes import Array, DType, f32, i32
from opdock.errors import GraphError
from opdock.graph import Node
from opdock.ops.sharding import Sharding
from opdock.precision import LARGEST, Precision
from opdock.tensor import Tensor

Table: TypeAlias = Tensor | Sequence[Tensor]
"""Rows along the first axis: one tensor, or equal segments of which the last may be shorter."""
Known: TypeAlias = Callable[[Tensor], Array | None]
"""Gives an i32 input's values in some run, or None if the run computed them on the device."""


class Op(ABC):
    """One op, declared once. Calling its instance checks the arguments and extends their graph.

    `reference`, `bound`, `decompose`, `sharding` and `column_parallel` take the tables, then the
    inputs, then the attributes by keyword. An op from another package has a dotted name, such as
    `mypackage.swish`.
    """

    name: ClassVar[str]
    since: ClassVar[tuple[int, int]] = (1, 0)
    """The interface version that added the op."""
    additions: ClassVar[Mapping[str | tuple[str, str], tuple[int, int]]] = {}
    """The version that added each later attribute or input, by name, and kind, as `(name, kind)`.

    A call that leaves such an attribute at its default does not have it among its `attrs`.
    """
    optional_inputs: ClassVar[Mapping[str, int]] = {}
    """The position of each input that a step has only if its call gives it. These come last."""
    choices: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The kinds that each of its string attributes may name."""
    primitive: ClassVar[bool] = False
    """Whether every backend that knows the call must run it. Any other call is decomposed."""
    narrow_since: ClassVar[tuple[int, int] | None] = None
    """The interface version from which a device may compute it in a narrower float than f32.

    Its `bound` must then allow for that. An op that only moves or selects values has None.
    """
    parts_overflow_f16: ClassVar[bool] = False
    """Whether its decomposition leaves f16's range on ordinary operands, as a sum of squares does.

    A device whose parts compute in f16 then leaves it to a later one that has it whole.
    """
    compute_bound: ClassVar[bool] = False
    """Whether a call does much arithmetic for each byte, so that it is worth a transfer."""
    flops_per_element: ClassVar[int] = 1
    """Its arithmetic for each element of its first input. A function such as `exp` counts as 1."""
    in_place: ClassVar[tuple[int, ...]] = ()
    """The inputs that the output may alias exactly."""
    reads_tables: ClassVar[bool] = True
    writes_tables: ClassVar[bool] = False
    """Whether it updates its tables. Its results are then the new tables, and then its outputs."""
    vocab_parallel: ClassVar[bool] = False
    """Whether its one table may be sharded by rows, and the shards' f32 results added.

    Its first input must be i32 ids of rows, and an id out of range must add nothing to its output.
    """
    row_ids_operand: ClassVar[int | None] = None
    """Which operand has the i32 ids of the only rows that it reads of its one table, if any.

    The tables are counted first. All ids that are out of range must have the same effect.
    """
    matrix_operand: ClassVar[int | None] = None
    """Which operand is a matrix [..., N, K] whose rows each decide one column of the result."""

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("opdock.ops.") and "." not in vars(cls).get("name", "."):
            raise GraphError(f"op {cls.name!r} needs a dotted name, as in 'mypackage.{cls.name}'")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str | tuple[Any, ...]:
        # An op that is a global of its module is that one object, in another process too.
        if self.__module__ != "__main__" and (module := sys.modules.get(self.__module__)):
            for name, value in list(vars(module).items()):
                if value is self:
                    return name
        return super().__reduce__()

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The op's signature, and its rule for shapes and types. It ends by calling `emit`."""

    @abstractmethod
    def reference(self, *args: Any, **kwargs: Any) -> Array | tuple[Array, ...]:
        """The definition, on float64 and int64 arrays. A table is one array."""

    def bound(self, *args: Any, **kwargs: Any) -> Array | float | tuple[Array | float, ...]:
        """How far each result may be from the reference. Its first argument is a `Precision`."""
        return 0.0

    def decompose(self, *args: Any, **kwargs: Any) -> None:
        """Write the result to the keyword `out` with other ops, given the keyword `tile_bytes`.

        No temporary may be larger than both `tile_bytes` and the largest input or output.
        `out` may alias the inputs in `in_place`.
        """
        self.fail("it has no decomposition")

    def sharding(self, axis: int, /, *args: Any, **kwargs: Any) -> Sharding | None:
        """How to shard the call when one of its operands arrives sharded along `axis`.

        None means that the operand is gathered, and every device runs the whole call. So does an
        answer with another axis for that operand.
        """
        return None

    def column_parallel(self, *args: Any, **kwargs: Any) -> Sharding | None:
        """How to shard the call by a weight, which is the first operand that the answer shards.

        That is where a tensor split starts. A weight that is too large for one buffer is also
        divided in this way, if it is the only sharded operand and an input, sharded by rows.
        """
        return None

    def is_linear(self, partial: Sequence[bool], /, **attrs: Any) -> bool:
        """Whether the call is linear in the inputs marked in `partial`, taken together.

        Those inputs are partial sums. If so, it runs on them, and the all-reduce comes after it.
        """
        return False

    def flops(self, call: Node, known: Known) -> int:
        """The arithmetic that a call needs, for profiles. A multiply-add counts as 2."""
        return self.flops_per_element * call.inputs[0].size

    def table_rows(self, call: Node, known: Known) -> int:
        """How many rows of each table a call reads or writes. If that is unknown, the most."""
        return rows_of(call.tables[0])

    def bytes_moved(self, call: Node, known: Known) -> int:
        """The least that a call must read and write, for profiles."""
        rows = self.table_rows(call, known) if call.tables else 0
        tables = sum(rows * _distinct_bytes(first, 1) for first, *_ in call.tables)
        return tables + sum(map(_distinct_bytes, (*call.inputs, *call.outputs)))

    def admits(self, precision: Precision, types: Sequence[DType]) -> bool:
        """Whether a device may declare `precision` for tables and inputs of these types."""
        return precision.kind != "int8" and (self.narrow_since is not None or not precision.narrow)

    def evaluate(self, operands: Sequence[Array], attrs: Mapping[str, Any]) -> tuple[Array, ...]:
        """`reference` on arrays of any type, with an entry for each result."""
        with np.errstate(all="ignore"):
            result = self.reference(*map(_widen, operands), **attrs)
        return result if isinstance(result, tuple) else (result,)

    def tolerance(
        self, operands: Sequence[Array], attrs: Mapping[str, Any], precision: Precision
    ) -> tuple[Array, ...]:
        """`bound` on arrays of any type, with an entry for each result and its last rounding."""
        with np.errstate(all="ignore"):
            bound = self.bound(precision, *map(_widen, operands), **attrs)
            bounds = bound if isinstance(bound, tuple) else (bound,)
            if precision.narrow:
                results = zip(self.evaluate(operands, attrs), bounds, strict=True)
                bounds = tuple(_stored(precision, *each) for each in results)
        # Where a bound is not finite, neither is the result.
        return tuple(np.where(np.isfinite(each), each, 0.0) for each in bounds)

    def emit(
        self,
        inputs: Sequence[Tensor],
        dtype: DType,
        shape: Sequence[int],
        out: Tensor | None = None,
        *,
        tables: Sequence[tuple[Tensor, ...]] = (),
        **attrs: Any,
    ) -> Tensor:
        """Add a call with one output of `dtype` and `shape` to the inputs' graph."""
        if out is None:
            out = inputs[0].graph.empty(dtype, shape, f"the result of {self.name}")
        elif self.operand("out", out, dtype).shape != tuple(shape):
            self.fail(f"out must be {dtype}{list(shape)}, not {out}")
        self._record(tables, inputs, [out], attrs)
        return out

    def fail(self, message: str) -> NoReturn:
        """Refuse the call, with a `GraphError` that names the op."""
        raise GraphError(f"{self.name}: {message}")

    def operand(self, name: str, x: object, *types: DType, ranks: Collection[int] = ()) -> Tensor:
        """Check that `x` is a tensor of one of `types` and `ranks`, where those are given."""
        if not isinstance(x, Tensor):
            hint = "; `graph.constant` makes one" * (isinstance(x, list) or hasattr(x, "__array__"))
            self.fail(f"{name} must be a tensor, not {type(x).__name__}{hint}")
        if types and x.dtype not in types:
            self.fail(f"{name} must be {' or '.join(map(str, types))}, not {x}")
        if ranks and len(x.shape) not in ranks:
            self.fail(f"{name} must have {' or '.join(map(str, ranks))} axes, not {x}")
        return x

    def table(
        self, name: str, table: Table, *types: DType, ranks: Collection[int]
    ) -> tuple[Tensor, ...]:
        """Check a table as `operand` does a tensor, and give its segments."""
        segments = tuple(table) if isinstance(table, list | tuple) else (table,)
        checked = tuple(self.operand(name, segment, *types, ranks=ranks) for segment in segments)
        if not checked:
            self.fail(f"{name} has no segments")
        first, last = checked[0], checked[-1]
        if (
            any((x.dtype, x.shape[1:]) != (first.dtype, first.shape[1:]) for x in checked)
            or any(x.shape != first.shape for x in checked[:-1])
            or last.shape[0] > first.shape[0]
        ):
            self.fail(f"the segments of {name} must be equal but for a shorter last, not {checked}")
        return checked

    def choice(self, name: str, value: str, choices: Collection[str]) -> str:
        """Check an attribute that names one of `choices`."""
        if not isinstance(value, str) or value not in choices:
            self.fail(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return value

    def number(self, name: str, value: float, low: float, high: float = 1e30) -> float:
        """Check a real attribute, and round it to the f32 that kernels will see."""
        if not isinstance(value, int | float | np.number) or not low <= value <= high:
            self.fail(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
        return float(np.float32(value))

    def count(self, name: str, value: int, low: int, high: float = math.inf) -> int:
        """Check an integer attribute."""
        if not isinstance(value, int | np.integer) or not low <= value <= high:
            self.fail(f"{name} must be an int from {low} to {high}, not {value!r}")
        return int(value)

    def _broadcast(self, name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
        try:
            return x.broadcast_to(*shape)
        except GraphError as error:
            self.fail(f"{name}: {error}")

    def _common_shape(self, *shapes: tuple[int, ...]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            self.fail(
                f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
            )

    def _record(
        self,
        tables: Sequence[tuple[Tensor, ...]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        attrs: Mapping[str, Any],
    ) -> None:
        if any(name in self.additions for name in attrs):
            parameters = inspect.signature(self.__call__).parameters
            attrs = {
                name: value
                for name, value in attrs.items()
                if name not in self.additions or value != parameters[name].default
            }
        graph, operands = inputs[0].graph, (tuple(tables), tuple(inputs), tuple(outputs))
        graph._add(Node(self, *operands, attrs, None, graph._scope))

    def _version(self, attrs: Mapping[str, Any], inputs: int = 0) -> tuple[int, int]:
        """The oldest interface that knows a call with these attributes, and this many inputs."""
        used = [
            *attrs,
            *attrs.items(),
            *(x for x, at in self.optional_inputs.items() if at < inputs),
        ]
        return max([self.since, *(since for key, since in self.additions.items() if key in used)])


class Elementwise(Op):
    """An op whose inputs and output have one shape, and which can be sharded along any axis."""

    def sharding(self, axis: int, /, *inputs: Tensor, **_: Any) -> Sharding:
        return Sharding([axis] * len(inputs), axis)


class Rowwise(Op):
    """An op that needs whole rows of its first input, and all of any others."""

    def sharding(self, axis: int, /, x: Tensor, *others: Tensor, **_: Any) -> Sharding | None:
        return Sharding([axis, *[None] * len(others)], axis) if axis < len(x.shape) - 1 else None


def loaded(dtype: DType) -> DType:
    """The type in which arithmetic sees values stored as `dtype`."""
    return i32 if dtype is i32 else f32


def rows_of(table: Sequence[Tensor]) -> int:
    return sum(segment.shape[0] for segment in table)


def rows_named(table: Sequence[Tensor], ids: Tensor, known: Known) -> int:
    """How many different rows of `table` are among `ids`, or at most could be."""
    if (values := known(ids)) is None:
        return min(ids.size, rows_of(table))
    return len(np.unique(values[(values >= 0) & (values < rows_of(table))]))


def _distinct_bytes(x: Tensor, first_axis: int = 0) -> int:
    """The size of its axes from `first_axis` on. A broadcast element counts once."""
    axes = zip(x.shape[first_axis:], x.strides[first_axis:], strict=True)
    return x.dtype.nbytes(math.prod(n if stride else min(n, 1) for n, stride in axes))


def on_rounded(
    precision: Precision, value: Callable[..., Array], error: Callable[..., Array], *operands: Array
) -> Array:
    """The bound of an elementwise `value`, given its `error` on operands that are not rounded."""
    if not precision.rounds_operands:
        return error(*operands)
    ends = ((x - moved, x + moved) for x in operands for moved in [precision.operand_error(x)])
    exact, worst = value(*operands), error(*operands)
    for corner in itertools.product(*ends):
        worst = np.fmax(worst, abs(value(*corner) - exact) + error(*corner))
    return worst


def _stored(precision: Precision, result: Array, bound: Array | float) -> Array | float:
    """`bound` with the rounding of the result.

    A narrow type may leave no digit of a finite result. An infinite one has a bound only if it may
    saturate.
    """
    if result.dtype.kind != "f":
        return bound
    bound = np.minimum(bound + precision.result_error(result, bound), LARGEST)
    return np.where(np.isfinite(result), bound, LARGEST * (np.isinf(result) & precision.saturates))


def _widen(array: Array) -> Array:
    return array.astype(np.int64 if array.dtype.kind == "i" else np.float64)
