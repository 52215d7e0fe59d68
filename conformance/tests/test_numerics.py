"""A device that does just what it declares must pass, and one that does worse must not."""

from dataclasses import replace

import numpy as np
import pytest

from opdock import Note, dtypes, ops
from opdock.backend import Approximation, Declined, Precision, Supported
from opdock_conformance import search
from opdock_conformance.cases import ViolationError
from opdock_conformance.export.declarations import parse
from opdock_conformance.interpreter import Interpreter, bytes_of
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.numerics import Declaration, of_op, without_int8

TABLES = (
    *(Approximation(name, relative=1e-3) for name in ("reciprocal", "sqrt", "rsqrt")),
    *(Approximation(name, relative=1e-3, absolute=1e-4) for name in ("exp", "log", "softplus")),
    *(Approximation(name, absolute=1e-3) for name in ("tanh", "erf", "sigmoid", "silu", "gelu")),
)
DECLARED = {
    "bf16": Precision("bf16", result="bf16"),
    "tf32": Precision("tf32"),
    "saturating f16": Precision("f16", result="f16", saturates=True),
    "f16 with subnormals": Precision("f16", result="f16", saturates=True, flushes=False),
    "tables": Precision(approximations=TABLES),
}
ARITHMETIC = [op.name for op in ops.ALL if op.narrow_since]


def rounded(x, kind, precision):
    if x.dtype.kind != "f" or kind == "f32":
        return x
    if kind == "f16":
        x = np.where(np.isinf(x), x, np.clip(x, -65504, 65504)) if precision.saturates else x
        return np.where(precision.flushes & (abs(x) < 2.0**-14), 0, x).astype(np.float16)
    if kind == "bf16":
        return dtypes.bf16.decode(dtypes.bf16.encode(x))
    return (np.asarray(x, np.float32).view(np.uint32) >> 13 << 13).view(np.float32)


class Loose(Interpreter):
    """Declares one precision and computes in another, with each approximation at its worst."""

    def __init__(self, declared, actual=None, fused=True):
        super().__init__()
        self.declared, self.actual, self.fused = declared, actual or declared, fused
        self.opener = lambda: Loose(declared, actual, fused)

    def supports(self, step):
        if not (self.fused or step.op.primitive):
            return Declined("it has only primitives")
        return Supported(precision=self.declared if step.op.narrow_since else Precision())

    def execute(self, step):
        actual, kind = self.actual, step.attrs.get("kind")
        if not step.op.narrow_since or kind in ops.binary.comparisons:
            return super().execute(step)
        operands = [rounded(x, actual.kind, actual) for x in step.load(bytes_of)]
        *tables, out = step.op.evaluate(operands, step.attrs)
        if step.op is ops.unary and kind not in ("neg", "abs", "relu"):
            error = np.where(np.isfinite(operands[0] + out), actual.function_error(kind, out), 0)
            out = out + 0.99 * error * (-1) ** np.arange(out.shape[-1])
        elif kind == "div":
            out = out * (1 + 0.99 * actual.approximation("reciprocal").relative)
        if actual.saturates and all(np.isfinite(x).all() for x in operands):
            out = np.nan_to_num(out)  # A divisor that has flushed to zero gives no infinity.
        return step.store(bytes_of, [*tables, rounded(out, actual.result, actual)])


def violations(device, wanted, profile="first use", seed=0):
    for subject in filter(wanted, SUBJECTS):
        for case in search.cases(subject, profile, seed):
            if isinstance(answer := case.attempt(device), ViolationError):
                yield f"{subject}: {answer}\n{case}"
                break


def is_arithmetic(subject):
    return subject.layer == "ops" and subject.op in ARITHMETIC and subject.dtype == "f32"


@pytest.mark.parametrize("name", ["bf16", "tables"])
def test_parts_that_round_as_declared_pass(name):
    device = Loose(DECLARED[name], fused=False)
    assert not [*violations(device, lambda x: is_arithmetic(x) and not ops.named(x.op).primitive)]


@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", DECLARED)
def test_no_declaration_raises_a_false_alarm(name, fused):
    def wanted(subject):
        is_graph = subject.layer == "models" or subject.name == "chains"
        if "f16" in name.split() and not fused:  # A norm's squares do not fit it, so that fails.
            return is_arithmetic(subject) and not ops.named(subject.op).parts_overflow_f16
        return is_arithmetic(subject) or is_graph

    assert not [*violations(Loose(DECLARED[name], fused=fused), wanted, "quick")]


SIGMOID = Approximation("sigmoid", absolute=1e-4)
SATURATING = DECLARED["saturating f16"]


@pytest.mark.parametrize(
    ("subject", "declared", "actual"),
    [
        ("matmul f32", Precision("tf32"), Precision("bf16")),
        ("matmul f32", Precision("f16"), Precision("f16", saturates=True)),
        ("binary mul f32", Precision(), Precision(result="bf16")),
        ("binary mul f32", SATURATING, replace(SATURATING, saturates=False)),
        ("unary neg", replace(SATURATING, flushes=False), SATURATING),
        ("rms_norm", Precision("tf32"), Precision("bf16")),
        ("softmax", Precision("tf32"), Precision("bf16")),
        ("unary tanh", Precision(approximations=(SIGMOID,)), DECLARED["tables"]),
        ("unary sigmoid", Precision(approximations=(SIGMOID,)), DECLARED["tables"]),
    ],
    ids=str,
)
def test_a_device_that_is_looser_than_it_declares_fails(subject, declared, actual):
    found = violations(Loose(declared, actual), lambda x: str(x) == f"ops/{subject}", "quick")
    assert "\nwrong: " in next(found)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: Approximation("exp", relative=0.02),
        lambda: Approximation("sigmoid", absolute=0.01),
        lambda: Approximation("rsqrt", absolute=1e-9),
        lambda: Approximation("exp", relative=float("nan")),
        lambda: Approximation("matmul", relative=1e-3),
        lambda: Precision("fp8"),
        lambda: Precision("f32", accumulator="bf16"),
        lambda: Precision("int8", 32, accumulator="f16"),
        lambda: Precision(result="int8"),
        lambda: Precision("f16", scale="f16"),
        lambda: Precision("int8", 32, scale="bf16"),
        lambda: Precision(approximations=(SIGMOID, SIGMOID)),
    ],
)
def test_a_declaration_past_a_ceiling_is_refused(declare):
    with pytest.raises(ValueError, match=r"ceiling|not|twice"):
        declare()


def quantized(x, levels, scale_type):
    step = abs(x).max(axis=-1, keepdims=True) / levels
    return np.round(x / step) * step.astype(scale_type)


@pytest.mark.parametrize("size", [1e-7, 1e-4, 1, 1e5])
def test_an_f16_scale_excuses_its_own_rounding_and_little_else(size):
    x = np.random.default_rng(0).standard_normal((64, 32)) * size
    plain, narrow = (Precision("int8", 32, scale=each, flushes=False) for each in ("f32", "f16"))
    error = abs(quantized(x, 127, np.float16) - x)
    assert (error <= narrow.activation_error(x)).all()
    assert (error > plain.activation_error(x)).any()
    if size >= 1:
        assert (abs(quantized(x, 63, np.float32) - x) > narrow.activation_error(x)).any()
    assert parse(str(narrow)) == narrow


@pytest.mark.parametrize("size", [1e-6, 1e-3, 1, 1e3])
def test_f16_scales_admit_a_kernel_that_expands_its_weights_to_f16(size):
    a, b = np.random.default_rng(0).standard_normal((2, 16, 64)) * [[[1]], [[size]]]
    declared, half = Precision("int8", 32, scale="f16"), Precision("f16")
    error = abs(rounded(a, "f16", half).astype(float) @ rounded(b, "f16", half).T - a @ b.T)
    for precision in declared, without_int8(declared):
        assert (error <= precision.product_error(a, b)).all()


def test_no_narrow_sum_may_lose_more_than_the_ceiling():
    ones = np.ones((1, 4096))
    (bound,) = ops.reduce.tolerance([ones], {"kind": "sum"}, Precision("bf16", accumulator="bf16"))
    assert bound < 0.1 * ones.sum()


@pytest.mark.parametrize("op", [ops.rms_norm, ops.layer_norm])
@pytest.mark.parametrize("scale", [1e-3, 0.012, 1, 300])
def test_no_row_leaves_a_norm_without_a_bound(op, scale):
    x = np.random.default_rng(0).standard_normal((1, 4096)) * scale
    operands, attrs = (
        [x, np.ones(4096), np.zeros(4096)][: 2 + (op is ops.layer_norm)],
        {"eps": 1e-6},
    )
    (bound,) = op.tolerance(operands, attrs, Precision("f16", accumulator="f16", saturates=True))
    assert bound.max() < 0.3 * abs(op.evaluate(operands, attrs)[0]).max()


def test_a_graph_whose_bound_would_pass_anything_is_not_counted():
    device = Loose(Precision("bf16", accumulator="bf16"), Precision())
    case = next(search.cases(next(x for x in SUBJECTS if str(x) == "models/full"), "quick", 0))
    assert case.attempt(device).route == "empty"


def test_a_narrow_matmul_does_not_loosen_a_decomposed_neighbour():
    half = Declaration(ops.matmul, (dtypes.f32,) * 2, Precision("f16"))
    parts = {ops.rms_norm: ["binary", "reduce"], ops.attention: ["binary", "matmul"]}
    notes = [Note("decomposed", op.name, "", frozenset(names)) for op, names in parts.items()]
    assert [of_op(op, [half], notes) for op in parts] == [Precision(), half.precision]


@pytest.mark.parametrize(
    ("op", "interface", "reason"),
    [(ops.copy, (1, 1), "which is not allowed"), (ops.softmax, (1, 0), "before interface 1.1")],
)
def test_an_op_that_may_not_be_narrow_is_not_excused(op, interface, reason):
    device = Interpreter()
    device.interface, device.supports = (
        interface,
        lambda step: Supported(precision=Precision("f16")),
    )
    assert reason in next(violations(device, lambda x: x.op == op.name))
