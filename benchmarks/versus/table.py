"""Alternate `opdock bench` and a peer on each case, and print the medians as a Markdown table.

The peer is a command that takes a model and `opdock bench`'s flags, and prints
{"prefill": x, "decode": y} in tokens per second. docs/performance.md says what the folder holds.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import recipes
import roofline
from cases import CASES, Case, Result


def rates(command: list[str]) -> dict[str, float]:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    result: dict[str, float] = json.loads(output.splitlines()[-1])
    return result


def compare(case: Case, model: Path, args: argparse.Namespace) -> dict[str, Result]:
    flags = [str(model), *case.flags, "--threads", str(args.threads)]
    ours = [sys.executable, "-m", "opdock", "bench", "--json", "--device", args.device, *flags]
    rounds = [
        (rates(ours), roofline.measure(args.threads), rates([*args.peer, *flags]))
        for _ in range(args.rounds)
    ]
    limits = roofline.Limits(*map(max, zip(*(limits for _, limits, _ in rounds), strict=True)))
    print(f"{case.title}: {limits}", file=sys.stderr)
    results = {}
    for phase, work in roofline.work(model, case).items():
        our = statistics.median(first[phase] for first, _, _ in rounds)
        peer = statistics.median(last[phase] for _, _, last in rounds)
        results[phase] = Result(our, peer, *work.share(our, limits))
    return results


def cells(result: Result | None) -> str:
    if result is None:
        return " | | | "
    digits = 1 if result.peer < 100 else 0
    return (
        f"{result.ours:.{digits}f} | {result.peer:.{digits}f} | **{result.ratio:.2f}** | "
        f"{result.share:.0%} {result.limit}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the models, and gets the generated ones")
    parser.add_argument("--peer", required=True, type=shlex.split)
    parser.add_argument("--device", default="cpu", help="one that computes on this processor")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="the cases whose title has this")
    parser.add_argument("--chart", type=Path, help="draw the ratios there; needs matplotlib")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    models = {x: args.folder / f"{x.model}.gguf" for x in CASES if args.only in x.title}
    for case, path in models.items():
        if not path.exists() and case.model in recipes.MODELS:
            recipes.write(path)
        elif not path.exists():
            parser.error(f"{path} is missing")
    if args.chart:
        import chart  # Now, so that a missing library does not waste the measurements.

    print("| Case | Prefill | Peer | Ratio | Of the limit | Decode | Peer | Ratio | Of the limit |")
    print("|---" + "|--:|--:|--:|---" * 2 + "|")
    table = {}
    for case, path in models.items():
        row = table[case.title] = compare(case, path, args)
        print(f"| {case.title} | {cells(row.get('prefill'))} | {cells(row.get('decode'))} |")
        sys.stdout.flush()
    if args.chart:
        chart.draw(table, args.chart)


if __name__ == "__main__":
    main()
