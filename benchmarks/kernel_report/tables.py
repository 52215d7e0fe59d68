"""A report as tables to read."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from .targets import figures

_WIDTH_IN_A_FILE = 200


def show(reports: dict[str, dict[str, Any]]) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_FILE
    for backend, report in reports.items():
        for target, kernels in report.get("kernels", {}).items():
            console.print(_kernels(f"{backend}, {target}", kernels))
            for name, kernel in kernels.items():
                if "error" in kernel:
                    console.print(f"{name} does not compile:\n{kernel['error']}")
    for backend, report in reports.items():
        table = _table(f"{backend}, as on {report['gpu']['name']}", "Count", "Target", "")
        for figure in figures(report):
            value = "no dots" if figure.value is None else _number(figure.value)
            table.add_row(figure.name, value, _number(figure.most), "MISSED" * figure.missed)
        console.print(table)


def _kernels(title: str, kernels: dict[str, dict[str, Any]]) -> Table:
    counts = "decode_launches", "prefill_launches", "registers", "spill_bytes", "shared_bytes"
    loop = "Loop", "Weights", "Per weight", "Loads", "Matrix instructions"
    table = _table(title, "Decode", "Prefill", "Registers", "Spill", "Shared", *loop)
    for name, kernel in kernels.items():
        cells = [name, *(_number(kernel.get(key)) for key in counts)]
        loops = kernel.get("loops", [])
        for each in loops[: None if "type" in kernel else 1]:
            weights = each["weights"] if "type" in kernel else 0
            table.add_row(
                *cells,
                _number(each["instructions"]),
                _number(weights or None),
                f"{each['instructions'] / weights:.2f}" if weights else "",
                " ".join(f"{count}x{width}B" for width, count in each["loads"].items()),
                " ".join(f"{count}x{opcode}" for opcode, count in each["matrix"].items()),
            )
            cells = [""] * len(cells)
        if not loops:
            table.add_row(*cells)
    return table


def _table(title: str, *columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0)
    table.add_column(title, overflow="fold")
    for name in columns:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
