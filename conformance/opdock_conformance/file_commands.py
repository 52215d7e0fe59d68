"""The commands `check-report`, `compare-reports` and `export`, none of which opens a device."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opdock import InputError
from opdock.backend import Precision
from opdock_conformance import destinations, interrupts, streams
from opdock_conformance.commands import FAILED
from opdock_conformance.options import Layer, Profile

EXPORT_FOLDER = Path("opdock-export")

_PRECISIONS = {
    **{kind: Precision(kind) for kind in ("f32", "tf32", "f16", "bf16")},
    "int8": Precision("int8", 32),
    **{f"int8/{block}": Precision("int8", block) for block in (32, 64, 128, 256)},
}


def check_report(
    reports: Annotated[list[Path], Argument(help="A JSON report, or one for each shard.")],
) -> None:
    """Check that a report, or a set of shards, is one whole run."""
    from opdock_conformance.reports import stored, wholeness

    streams.guard()
    loaded, problems = [], []
    for path in reports:
        try:
            loaded.append((str(path), stored.load(path)))
        except stored.DamagedReportError as error:
            problems.append(str(error))
    if problems := problems or wholeness.problems(loaded):
        _show([*problems, "Not a whole run."])
        raise typer.Exit(FAILED)
    _show([*wholeness.summary(loaded), "A whole run."])


def compare_reports(
    old: Annotated[Path, Argument(help="The JSON report from before the change.")],
    new: Annotated[Path, Argument(help="The JSON report from after it.")],
) -> None:
    """List the regressions from one report to another, as after a driver update."""
    from opdock_conformance.reports import comparison, stored, wholeness

    streams.guard()
    before, after = stored.load(old), stored.load(new)
    for path, report in (old, before), (new, after):
        _show(f"Warning: {path}: {problem}" for problem in wholeness.contradictions(report))
    found = comparison.compare(before, after)
    _show(found.lines())
    if found.regressions:
        raise typer.Exit(FAILED)


def export(
    cases: Annotated[
        list[Path] | None, Argument(help="Saved cases. By default, the suite draws its own.")
    ] = None,
    out: Annotated[Path, Option("--out", "-o", help="The folder to write in.")] = EXPORT_FOLDER,
    precision: Annotated[
        str, Option(help=f"What matmuls and attention declare: {', '.join(_PRECISIONS)}.")
    ] = "f32",
    numerics: Annotated[
        str | None, Option(help='What every op declares, as a report shows it: "f16, f16 sums".')
    ] = None,
    op: Annotated[list[str] | None, Option(help="Export only this op. May repeat.")] = None,
    layer: Annotated[
        list[Layer] | None, Option(help="By default ops, or all with --subject. May repeat.")
    ] = None,
    subject: Annotated[
        list[str] | None, Option(help="Export only subjects like '*matmul q4_k'. May repeat.")
    ] = None,
    profile: Annotated[
        Profile | None, Option(help="How many cases to draw. By default, quick.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Which cases to draw. By default, 0.")] = None,
    max_kib: Annotated[
        int | None, Option(min=1, help="Leave out larger files, as for a slow simulator.")
    ] = None,
) -> None:
    """Write cases with their accepted results as .npz, for a test bench with no Python."""
    if precision not in _PRECISIONS:
        raise InputError(f"unknown precision {precision!r}; choose from {', '.join(_PRECISIONS)}")
    if numerics is not None and precision != "f32":
        raise InputError("give --precision or --numerics, and not both")
    if cases and (op or layer or subject or profile or seed is not None or max_kib):
        raise InputError("saved cases take only --out, --precision and --numerics")
    destinations.check_folder(out)
    streams.guard()

    from opdock_conformance.export import archive, declarations, sources, writing

    declared = _PRECISIONS[precision] if numerics is None else declarations.parse(numerics)
    chosen: Iterable[sources.Source]
    if cases:
        chosen = list(map(sources.from_file, cases))
    else:
        layers = layer or ([] if subject else [Layer.OPS])
        subjects = sources.choose_subjects(op or (), layers, subject or ())
        chosen = sources.drawn(subjects, (profile or Profile.QUICK).value, seed or 0)
    sizes, too_large = dict[Path, int](), 0
    with interrupts.like_ctrl_c():  # So that SIGTERM also removes the draft of a file.
        for source in chosen:
            data = archive.encode(source, declared, every_op=numerics is not None)
            if max_kib and len(data) > max_kib << 10:
                too_large += 1
                continue
            sizes[path := writing.write(source, data, out)] = len(data)
            _show([str(path)])
    if not sizes and too_large:
        raise InputError(f"each of those cases is over {max_kib} KiB; raise --max-kib")
    if not sizes:
        raise InputError("that choice has no single calls; change --op, --layer or --subject")
    left_out = f" Over --max-kib, and left out: {too_large:,}." if too_large else ""
    mebibytes = sum(sizes.values()) / 2**20
    typer.echo(f"Cases exported: {len(sizes):,} ({mebibytes:,.1f} MiB).{left_out}", err=True)


def _show(lines: Iterable[str]) -> None:
    """Print lines that may quote a file, which must not control the terminal or forge a line."""
    for line in lines:
        print("".join(x if x.isprintable() else ascii(x)[1:-1] for x in line))
