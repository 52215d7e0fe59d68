"""Mutate the kernels of `cpu` and of the GPUs, and count the mutants that the suite catches.

It exits with 1 if a subject fails with no mutation, and with 2 if it cannot measure.
"""

import argparse
import json
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opdock import OpdockError

from . import branches, equivalents, report
from .builds import Builds
from .campaign import COUNTED, Campaign, Trial
from .cpu import Cpu
from .gpu import Gpu
from .mutants import Mutant, shuffled
from .operators import OPERATORS
from .suite import Suite, select
from .targets import Target
from .toolchain import ROOT, ToolError

_TARGETS: dict[str, Callable[[], Target]] = {"cpu": Cpu, "gpu": Gpu}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("kernel_mutants", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--target", action="append", choices=_TARGETS, help="only this; may repeat")
    add("--operator", action="append", choices=OPERATORS, help="only this; may repeat")
    add("--count", type=int, default=200, help="the mutants that count, shared among the targets")
    add("--seed", type=int, help="repeat or resume the sample of an earlier run")
    add("--mutant", action="append", default=[], metavar="NAME", help="run it anew; may repeat")
    add("--budget", type=float, default=20, help="seconds of subjects for a mutant; 0 is no limit")
    add("--timeout", type=float, help="the seconds after which a case is a hang")
    add("--every-subject", action="store_true", help="also those in which it changes no value")
    add("--coverage", action="store_true", help="measure the branches reached, with no mutants")
    add("--profile", default="standard", choices=("quick", "standard", "deep"))
    add("--suite-seed", type=int, default=0, help="the seed of the suite's cases")
    add("--subject", action="append", default=[], metavar="GLOB", help="only these; may repeat")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    add("--cache", type=Path, default=ROOT / "build" / "kernel-mutants", metavar="DIR")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.count < 1 or options.budget < 0 or (options.timeout or 0) < 0:
        parser.error("--count must be at least 1, and --budget and --timeout cannot be negative")
    if options.seed is None:
        options.seed = random.randrange(1 << 32)
    try:
        if options.json:
            options.json.touch()  # A bad path should not wait for the end of the run.
        document = _measure(options)
        if options.json:
            options.json.write_text(json.dumps(document, indent=1) + "\n", "utf-8")
    except (ToolError, OpdockError, OSError) as error:
        print(f"kernel_mutants: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        if not options.coverage:
            print(f"Interrupted. Add --seed {options.seed} to resume.", file=sys.stderr)
        return 130
    print(*(report.of_branches if options.coverage else report.of_mutants)(document), sep="\n")
    return int(any(target["failures"] for target in document["targets"].values()))


def _measure(options: argparse.Namespace) -> dict[str, Any]:
    suite = Suite(options.profile, options.suite_seed, select(options.subject))
    names = dict.fromkeys(options.target or _TARGETS)
    targets = [Builds(_TARGETS[name](), options.cache) for name in names]
    for builds in targets:
        builds.target.timeout = options.timeout or builds.target.timeout
    head = {
        "version": 1,
        "profile": suite.profile,
        "suite_seed": suite.seed,
        "subjects": options.subject,
    }
    if options.coverage:
        return head | {"targets": {x.target.name: branches.measure(x, suite) for x in targets}}
    return head | _campaigns(targets, suite, options)


def _campaigns(
    targets: Sequence[Builds], suite: Suite, options: argparse.Namespace
) -> dict[str, Any]:
    known = equivalents.load()
    existing = {mutant.name for builds in targets for mutant in builds.mutants}
    if unknown := sorted({*options.mutant} - existing):
        raise ToolError(f"there is no mutant {unknown[0]}; a name lapses if its function changes")
    print(f"Seed {options.seed}", file=sys.stderr)
    summaries, records = {}, []
    for index, builds in enumerate(targets):
        target = builds.target
        named = [mutant for mutant in builds.mutants if mutant.name in options.mutant]
        if options.mutant and not named:
            continue
        print(f"Building {target.name}", file=sys.stderr)
        population = [x for x in builds.units if x.operator in (options.operator or OPERATORS)]
        campaign = Campaign(builds, suite, options.budget or math.inf, every=options.every_subject)
        summaries[target.name] = {
            "setting": target.setting,
            "population": len(population),
            "failures": campaign.survey.failures,
        }
        trials: Iterator[tuple[Mutant, Trial]]
        if named:
            trials = ((mutant, campaign.trial(mutant, again=True)) for mutant in named)
        else:
            count = len(range(index, options.count, len(targets)))
            trials = _sample(campaign, shuffled(population, options.seed), count, known)
        for mutant, trial in trials:
            verdict = f"caught by {trial.subject}" if trial.subject else trial.status
            print(f"{mutant.name}: {verdict} ({trial.cpu_seconds:.1f} s)", file=sys.stderr)
            record = {"name": mutant.name, "target": target.name, "operator": mutant.operator}
            records.append(record | {"diff": mutant.diff(target.sources)} | asdict(trial))
    return {
        "seed": options.seed,
        "targets": summaries,
        "tally": report.tally(records),
        "mutants": records,
        "lapsed": [x for x in known if x.partition("/")[0] in summaries and x not in existing],
    }


def _sample(
    campaign: Campaign, mutants: Iterator[Mutant], count: int, known: dict[str, Trial]
) -> Iterator[tuple[Mutant, Trial]]:
    """Try mutants until `count` of them have counted."""
    while count and (mutant := next(mutants, None)):
        trial = known.get(mutant.name) or campaign.trial(mutant)
        count -= trial.status in COUNTED
        yield mutant, trial
