"""The branches of the kernels that the suite reaches, as gcov counts them."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import toolchain
from .builds import Builds
from .suite import Suite

_PATIENCE = 10

Branch = tuple[str, int, int, int]
"""A file, a line, the number of branches on that line, and the index of one."""


def measure(builds: Builds, suite: Suite) -> dict[str, Any]:
    """Run the suite on a build with counters. A branch is reached if any unit's copy of it is."""
    target, (opener, folder) = builds.target, builds.counting()
    failures = {}
    with suite.examining(target, opener, _PATIENCE) as examine:
        for done, subject in enumerate(suite.subjects, 1):
            if failure := examine(subject).failure:
                failures[str(subject)] = failure
            print(f"{target.name}, {done} of {len(suite.subjects)}: {subject}", file=sys.stderr)

    counts = Counter[Branch]()
    for unit in target.units:
        for branch, count in _branches(folder, unit):
            if branch[0] in target.sources:
                counts[branch] += count
    missed = Counter(branch[:2] for branch, count in counts.items() if not count)
    totals = Counter(branch[:2] for branch in counts)
    return {
        "setting": target.setting,
        "branches": len(counts),
        "reached": len(counts) - missed.total(),
        "unreached": [
            {
                "file": file,
                "line": line,
                "unreached": count,
                "branches": totals[file, line],
                "source": target.sources[file].splitlines()[line - 1].strip(),
            }
            for (file, line), count in sorted(missed.items())
        ],
        "failures": failures,
    }


def _branches(folder: Path, unit: str) -> Iterator[tuple[Branch, int]]:
    notes = Path(unit).with_suffix(".gcno")
    output = toolchain.run(
        "gcov", "--branch-probabilities", "--json-format", "--stdout", notes, cwd=folder
    )
    for file in json.loads(output)["files"]:
        for line in file["lines"]:
            place = Path(file["file"]).name, line["line_number"], len(line["branches"])
            for index, branch in enumerate(line["branches"]):
                yield (*place, index), branch["count"]
