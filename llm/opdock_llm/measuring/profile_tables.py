"""What `opdock profile` prints."""

from collections.abc import Iterator, Sequence

from opdock_llm.measuring.profiling import DeviceRow, Findings, MissingRow, Phase, Row


def lines(findings: Findings) -> Iterator[str]:
    for device in findings.devices:
        yield from _device(device)
    for name, phase in findings.phases.items():
        yield from _totals(name, phase)
        several = len(findings.devices) > 1
        yield from _table(f"{name} by op", phase.ops, phase, several)
        yield from _table(f"{name} by layer", phase.layers, phase, several)
        yield from _missing(name, phase.missing_kernels)


def _device(device: DeviceRow) -> Iterator[str]:
    limits = device.limits
    yield f"{device.name}: {device.description}" + f" ({device.driver})" * bool(device.driver)
    rates = (
        f"  limits: {limits.bandwidth / 1e9:,.1f} GB/s, and {limits.flop_rate / 1e9:,.1f} GFLOP/s"
    )
    if limits.probed:
        yield f"{rates} in a matmul of {limits.weight_type} weights"
    else:
        yield f"{rates}, from the best of its own steps where it declines a probe"
    if device.stepwise:
        yield (
            "  It cannot time its steps, so they ran one at a time. Each time includes a launch "
            "and a wait,\n  and is not that of a fused program."
        )


def _totals(name: str, phase: Phase) -> Iterator[str]:
    wall = phase.wall_seconds

    def part(seconds: float) -> str:
        return f"{seconds * 1e3:,.2f} ms ({seconds / wall:.1%})"

    yield (
        f"\n{name} of {phase.tokens:,} tokens: wall time {wall * 1e3:,.2f} ms, "
        f"or {phase.unprofiled_seconds * 1e3:,.2f} ms with profiling off"
    )
    yield (
        f"  spans {part(phase.span_seconds)}, launches {part(phase.launch_seconds)}, "
        f"host {part(phase.host_seconds)}"
    )


def _table(title: str, rows: Sequence[Row], phase: Phase, with_devices: bool) -> Iterator[str]:
    yield (
        f"\n{'count':>7}{'ms':>11}{'of wall':>9}{'MB':>11}{'GB/s':>8}{'MFLOP':>11}{'GFLOP/s':>9}"
        f"{'of limit':>10}  {title}"
    )
    for row in rows:
        bandwidth, rate = (
            f"{amount / row.seconds / 1e9:,.1f}" if amount and row.seconds else ""
            for amount in (row.bytes, row.flops)
        )
        flops = f"{row.flops / 1e6:,.1f}" if row.flops else ""
        share = "" if row.share_of_limit is None else f"{row.share_of_limit:.0%}"
        yield (
            f"{row.count:7,}{row.seconds * 1e3:11,.2f}{row.seconds / phase.wall_seconds:9.1%}"
            f"{row.bytes / 1e6:11,.1f}{bandwidth:>8}{flops:>11}{rate:>9}{share:>10}  {row.name}"
        ) + f" on {row.device}" * with_devices


def _missing(phase: str, rows: Sequence[MissingRow]) -> Iterator[str]:
    if not rows:
        yield f"\n{phase} lacks no kernel"
        return
    yield (
        f"\n{'ms lost':>10}{'calls':>7}{'steps':>8}{'ms':>11}{'transfers':>11}{'ms':>9}"
        f"{'ms at limit':>13}  missing kernels in {phase}"
    )
    for row in rows:
        yield (
            f"{row.lost_seconds * 1e3:10,.2f}{row.calls:7,}{row.steps:8,}"
            f"{row.step_seconds * 1e3:11,.2f}{row.transfers:11,}{row.transfer_seconds * 1e3:9,.2f}"
            f"{row.least_seconds * 1e3:13,.2f}  {row.note}"
        )
