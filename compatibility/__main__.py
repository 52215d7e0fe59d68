"""`python -m compatibility` brings the snapshot up to date."""

from typing import Annotated

import typer

from compatibility import SNAPSHOT, outline
from compatibility.changes import compare
from compatibility.surfaces import SURFACES


def update(
    unreleased: Annotated[
        bool, typer.Option("--unreleased", help="Accept breaks, of what no release has had.")
    ] = False,
) -> None:
    """Add what is new to the snapshot. A file with a break is left as it is."""
    refused = False
    for name, describe in SURFACES.items():
        path, current = SNAPSHOT / f"{name}.txt", describe()
        changes = compare(outline.parse(path.read_text("utf-8")), current)
        for change in changes:
            print(f"{path.name}: {change}")
        if unreleased or not any(change.breaks for change in changes):
            path.write_text(outline.render(current), "utf-8")
        else:
            refused = True
    raise typer.Exit(int(refused))


typer.run(update)
