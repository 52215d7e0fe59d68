"""The table's ratios as bars."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt

from cases import Result

_COLOURS = {"prefill": "#2a6fb0", "decode": "#d9822b"}


def draw(table: Mapping[str, Mapping[str, Result]], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "opdock", "font.size": 9}
    size = (8, 1 + 0.3 * len(table))
    figure, panels = plt.subplots(1, 2, figsize=size, sharex=True, sharey=True, layout="tight")
    for axes, (phase, colour) in zip(panels, _COLOURS.items(), strict=True):
        rows = {at: row[phase].ratio for at, row in enumerate(table.values()) if phase in row}
        axes.bar_label(axes.barh(list(rows), list(rows.values()), 0.7, color=colour), fmt=" %.2f")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=phase.capitalize(), xlabel="Tokens per second, as a multiple of the peer's")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.15)
    panels[0].set_yticks(range(len(table)), table)
    panels[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
