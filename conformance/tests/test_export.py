"""`opdock export`: its files, read as the docs describe them, give the suite's own verdicts."""

import io
import json
import shutil
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from opdock import InputError, dtypes, open_device, ops
from opdock.backend import Approximation, Precision, Supported
from opdock.dtypes import bf16, f16, f32, i32
from opdock.simulated import Wrapper
from opdock_conformance import saved
from opdock_conformance.calls import Call, CallRunner, counting
from opdock_conformance.cases import ViolationError
from opdock_conformance.export import archive, declarations, sources
from opdock_conformance.file_commands import export
from opdock_conformance.judge import accepted
from opdock_conformance.layers.claims import Description
from opdock_conformance.operands import Layout, Operand
from opdock_conformance.options import Layer

INF, NAN = np.inf, np.nan
F32 = Precision()


def exported(call, precision=F32, **options):
    data = archive.encode(sources.Source(call, "a subject", "a test"), precision, **options)
    return dict(np.load(io.BytesIO(data), allow_pickle=False))


def text(file, key):
    return file[key].item().decode()


def values(file, view):
    """A view's values, by the rule for addresses in the docs."""
    block, size = file[f"{view}/block"], file[f"{view}/block_bytes"]
    *outer, row = shape = file[f"{view}/shape"]
    index = np.indices((*outer, row // block))
    index[-1] *= block
    starts = np.tensordot(file[f"{view}/strides"], index, 1) // block * size
    places = file[f"{view}/byte_offset"] + starts[..., None] + np.arange(size)
    data = file[f"memories/{file[f'{view}/memory']}"][places]
    return dtypes.named(text(file, f"{view}/type")).decode(data.ravel()).reshape(shape)


def passes(file, name, got):
    """The rule for verdicts in the docs."""
    low, high, also = (file[f"results/{name}/{key}"] for key in ("low", "high", "also"))
    inside = (low <= got) & (got <= high)
    return inside | (also & 1 > 0) & (got == 0) | (also & 2 > 0) & np.isnan(got)


def dense(x, dtype=f32):
    x = np.array(x, float)
    strides = tuple(stride // x.itemsize for stride in x.strides)
    with np.errstate(over="ignore"):
        return Operand.holding(dtype, Layout(x.shape, strides, 0, x.size), dtype.encode(x), 1)


@pytest.mark.parametrize(
    ("expected", "bound", "types", "right", "wrong"),
    [
        (1, 0, [f32], [1], [1 + 2**-23, 0, NAN, INF]),
        (1 + 2**-11, 0, [f16], [1], [1 + 2**-10]),
        (1, 0.25, [f32], [0.75, 1.25], [0.75 - 2**-24, 1.25 + 2**-23]),
        (2**-20, 0, [f16], [2**-20, 0], [2**-21]),
        (2**-20, 0, [f32, f16], [2**-20, -0.0], [2**-21]),
        (2**-20, 0, [f32], [2**-20], [0]),
        (65500, 100, [f16], [65504], [INF]),
        (-3.38e38, 1e37, [bf16], [-(2 - 2**-7) * 2.0**127], [-INF]),
        (3.4e38, 1e37, [f32], [np.finfo(np.float32).max], [INF]),
        (65530, 100, [f16], [65504, INF], [NAN]),
        (-INF, 0, [f32], [-INF], [INF, NAN, -3e38]),
        (NAN, 0, [f32], [NAN], [0, INF]),
        (2**30 + 1, 5, [i32], [2**30 + 1], [2**30]),
    ],
)
def test_the_accepted_values(expected, bound, types, right, wrong):
    allowed = accepted(np.array([expected]), np.array(bound), types)
    assert allowed.holds(np.array(right, float)).all()
    assert not allowed.holds(np.array(wrong, float)).any()


class Declaring(Wrapper):
    """A device that declares a precision wherever it may."""

    def __init__(self, inner, precision):
        super().__init__(inner)
        self.precision = precision

    def supports(self, step):
        admitted = step.op.admits(self.precision, step.types)
        return Supported(precision=self.precision if admitted else Precision())


def probes(file, name, at, dtype):
    """Values of `dtype` at each end of an element's interval and next to them, and special ones."""
    ends = [file[f"results/{name}/{key}"][at] for key in ("low", "high")]
    if dtype is i32:
        return (np.array(ends[0], np.int64) + np.array([-1, 0, 1])).astype(np.int32)
    dtype = f32 if dtype.block > 1 else dtype
    bits = dtype.encode(ends).view(f"u{dtype.block_bytes}")
    near = dtype.decode(np.concatenate([bits - 1, bits, bits + 1]).view(np.uint8))
    return [*near, 0, INF, -INF, NAN]


def assert_same_verdicts(call, precision, places):
    """Change one element of a right result at a time, and ask both the file and the suite."""
    file, verdicts = exported(call, precision, every_op=True), set()
    with (
        open_device("reference") as device,
        CallRunner(Declaring(device, precision)) as runner,
        np.errstate(all="ignore"),
    ):
        results = runner.run(call)
        assert runner.judge(call, results).precisions == (text(file, "precision"),)
        assert text(file, "results").split() == list(results)
        for name, result in results.items():
            assert passes(file, name, result).all()
            dtype = dtypes.named(
                text(file, text(file, f"results/{name}/views").split()[0] + "/type")
            )
            for at in places(file[f"results/{name}/expected"]):
                for probe in probes(file, name, at, dtype):
                    got = result.copy()
                    got[at] = probe
                    try:
                        verdict = bool(runner.judge(call, results | {name: got}))
                    except ViolationError:
                        verdict = False
                    assert passes(file, name, got).all() == verdict, (name, at, probe)
                    verdicts.add(verdict)
    return verdicts


SPECIAL = [1 + 2**-11, 65519.99, 65520, 2**-15, -(2**-24), 1e-40, 3.4e38, 0, -INF, NAN]
RANDOM = np.random.default_rng(0).standard_normal((2, 64))


def cast(source, target):
    return Call(ops.copy, {"x": dense(SPECIAL, source)}, (dense(SPECIAL, target),))


def matmul(dtype):
    operands = {"a": dense(RANDOM[:1]), "b": dense(RANDOM, dtype)}
    return Call(ops.matmul, operands, (dense([[0, 0]]),))


EXP = Call(ops.unary, {"x": dense([88.72283, 89, -90, NAN])}, (dense([0] * 4),), {"kind": "exp"})


@pytest.mark.parametrize(
    ("call", "precision"),
    [
        *((cast(*pair), Precision()) for pair in [(f32, f16), (f32, bf16), (f16, f32)]),
        (EXP, Precision("f16")),
        (
            EXP,
            Precision("bf16", result="bf16", approximations=(Approximation("exp", relative=0.01),)),
        ),
        (replace(EXP, free_nans=True), Precision()),
        (counting(2), Precision()),
        (matmul(f16), Precision("f16")),
        (matmul(f16), Precision("int8", 32)),
        (matmul(dtypes.q8_0), Precision("int8", 64)),
        (replace(matmul(dtypes.q8_0), lossless=True), Precision("int8", 32)),
    ],
)
def test_a_file_gives_the_suites_verdicts(call, precision):
    assert assert_same_verdicts(call, precision, lambda x: np.ndindex(x.shape)) == {True, False}


@np.errstate(all="ignore")
def assert_whole(call):
    """The file alone is enough to compute its expected values."""
    file, operands = exported(call), []
    for name in text(file, "tables").split():
        count = file[f"tables/{name}/segments"]
        operands += [np.concatenate([values(file, f"tables/{name}/{x}") for x in range(count)])]
    operands += [values(file, f"inputs/{name}") for name in text(file, "inputs").split()]
    attrs = {name: file[f"attrs/{name}"].item() for name in text(file, "attrs").split()}
    attrs = {name: x.decode() if isinstance(x, bytes) else x for name, x in attrs.items()}
    results = ops.named(text(file, "op")).evaluate(operands, attrs)
    for name, result in zip(text(file, "results").split(), results, strict=True):
        expected, views = file[f"results/{name}/expected"], text(file, f"results/{name}/views")
        assert np.concatenate([values(file, x) for x in views.split()]).shape == expected.shape
        assert {file[f"results/{name}/{x}"].shape for x in ("low", "high", "also")} == {
            result.shape
        }
        largest = abs(result[np.isfinite(result)]).max(initial=0)
        np.testing.assert_allclose(result, expected, 1e-9, 1e-9 * largest)


@pytest.mark.parametrize("subject", ["ops/scatter_rows q4_0", "ops/top_k", "ops/causal_conv1d"])
def test_drawn_cases_are_whole(subject):
    for source in sources.drawn(sources.choose_subjects((), (), [subject]), "first use", 0):
        assert_whole(source.call)


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision", [Precision(), Precision("f16"), Precision("int8", 32)], ids=str
)
def test_every_op_is_whole_and_gives_the_suites_verdicts(precision):
    def extremes(x):
        finders = (np.argmin, np.argmax) if x.size else ()
        return {np.unravel_index(find(abs(x)), x.shape) for find in finders}

    for source in sources.drawn(sources.choose_subjects((), ["ops"], ()), "first use", 1):
        assert_whole(source.call)
        assert_same_verdicts(source.call, precision, extremes)


def test_aliases_share_their_memory_and_broadcasts_are_made():
    a, b = dense([[1, 2], [3, 4]]), dense([5, 6])
    file = exported(Call(ops.binary, {"a": a, "b": b}, (a,), {"kind": "add"}))
    assert [file[f"{x}/memory"] for x in ("inputs/a", "inputs/b", "outputs/out")] == [0, 1, 0]
    assert (file["memories"], text(file, "outputs/out/in_place_of")) == (2, "a")
    assert file["inputs/b/strides"].tolist() == [0, 1]


def test_members_are_plain_and_text_is_a_c_string():
    data = archive.encode(sources.Source(EXP, "s", "o"), Precision())
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        assert {(x.compress_type, x.extra, x.flag_bits) for x in file.infolist()} == {(0, b"", 0)}
        assert file.read("attrs/kind.npy").endswith(b"\nexp\0")
    assert {x.dtype.str for x in exported(EXP).values() if x.dtype.kind != "S"} == {
        "|u1",
        "<i8",
        "<f8",
    }


def test_a_c_program_judges_a_kernel(tmp_path, lacking):
    if not (compiler := shutil.which("cc")):
        lacking("there is no C compiler")
    export(out=tmp_path, subject=["ops/matmul f32"], max_kib=512)
    for fault in 0, 1:
        source, bench = Path(__file__).with_name("export_bench.c"), tmp_path / "bench"
        flags = "-std=c99", "-Wall", "-Werror", f"-DDROPPED_TERMS={fault}"
        subprocess.run([compiler, *flags, source, "-o", bench], check=True)
        runs = [subprocess.run([bench, x], capture_output=True) for x in tmp_path.glob("*.npz")]
        assert {run.returncode for run in runs} | {0} == {0, fault}
        assert len(runs) > 3


def save(case, folder, subject="ops/unary exp"):
    return saved.save(saved.Saved("npu", subject, "wrong", case), folder)


def test_the_command_exports_a_saved_case(opdock, tmp_path):
    case = save(matmul(dtypes.q8_0), tmp_path, "../ops/matmul q8_0")
    result = opdock("export", case, "--precision", "int8")
    (path,) = (tmp_path / "opdock-export").iterdir()
    assert (result.returncode, result.stdout) == (0, f"{path.relative_to(tmp_path)}\n")
    with np.load(path) as file:
        assert (text(file, "precision"), text(file, "op")) == ("int8/32", "matmul")


def test_no_file_is_replaced_or_half_written(tmp_path, monkeypatch):
    cases, out = [save(EXP, tmp_path)], tmp_path / "out"
    export(cases, out)
    (path,) = out.iterdir()
    first = path.stat()
    export(cases, out)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (first.st_ino, first.st_mtime_ns)
    path.write_text("mine")
    with pytest.raises(InputError, match="a different file has that name"):
        export(cases, out)
    assert path.read_text() == "mine"

    def full(_):
        raise OSError(28, "No space left on device")

    path.unlink()
    monkeypatch.setattr("opdock_conformance.destinations.check_folder", lambda _: None)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match="No space left"):
        export(cases, out)
    assert not list(out.iterdir())


@pytest.mark.parametrize(
    "precision",
    [
        Precision("int8", 64, result="bf16"),
        Precision("f16", accumulator="f16", saturates=True, flushes=False),
        Precision(approximations=(Approximation("exp", absolute=6e-8, relative=1.4e-3),)),
        Precision(approximations=(Approximation("log"), Approximation("rsqrt", relative=1e-5))),
    ],
    ids=str,
)
def test_numerics_are_read_as_a_report_shows_them(precision):
    assert declarations.parse(str(precision)) == precision


def test_numerics_widen_the_bounds_of_any_op(tmp_path):
    call = Call(ops.unary, {"x": dense([0, 1])}, (dense([0, 0]),), {"kind": "exp"})
    export([save(call, tmp_path)], tmp_path / "out", numerics="f32, exp within 0.01 relative")
    (path,) = (tmp_path / "out").iterdir()
    file = dict(np.load(path))
    approximate = file["results/out/expected"] * 1.009
    assert passes(file, "out", approximate).all()
    assert text(exported(call, Precision("f16")), "precision") == "f32"
    assert not passes(exported(call), "out", approximate).any()


def test_bad_requests_write_nothing(tmp_path):
    good, damaged = save(EXP, tmp_path), save(counting(2), tmp_path)
    document = json.loads(damaged.read_text())
    document["case"]["attrs"]["items"] = []
    damaged.write_text(json.dumps(document))
    for options, cause in [
        ({"precision": "f8"}, "unknown precision"),
        ({"numerics": "f16, fast"}, "'fast' is no part"),
        ({"numerics": "f32, exp within 0.5 relative"}, "past the ceiling"),
        ({"numerics": "f32, exp within reason"}, "not an absolute or a relative"),
        ({"numerics": "f16", "precision": "f16"}, "not both"),
        ({"op": ["matmull"]}, "matmull"),
        ({"subject": ["matmul"]}, "no subject matches"),
        ({"layer": [Layer.MODELS]}, "no single calls"),
        ({"subject": ["ops/unary neg"], "max_kib": 1}, "raise --max-kib"),
        ({"cases": [good], "seed": 0}, "take only"),
        ({"cases": [good, save(Description(), tmp_path)]}, "not a single call"),
        ({"cases": [good, damaged]}, "cannot use the case"),
        ({"cases": [good], "out": good}, "is a file"),
    ]:
        with pytest.raises(InputError, match=cause):
            export(**{"out": tmp_path / "out", **options})
    assert not (tmp_path / "out").exists()
