"""The text of a report, from the document that `--json` stores."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .campaign import COUNTED
from .operators import OPERATORS

Document = Mapping[str, Any]


def tally(mutants: Sequence[Document]) -> dict[str, dict[str, int]]:
    """The number of mutants with each status: by target, by operator within it, and in all."""
    groups = {}
    for target in dict.fromkeys(each["target"] for each in mutants):
        groups[target] = own = [each for each in mutants if each["target"] == target]
        for operator in OPERATORS:
            groups[f"{target} {operator}"] = [x for x in own if x["operator"] == operator]
    groups["all"] = list(mutants)
    return {name: Counter(x["status"] for x in group) for name, group in groups.items() if group}


def of_mutants(document: Document) -> Iterator[str]:
    for mutant in document["mutants"]:
        if mutant["status"] in COUNTED and mutant["status"] != "caught":
            yield from (
                f"{mutant['status']}: {mutant['name']}",
                mutant["diff"],
                mutant["detail"],
                "",
            )
    columns = *COUNTED, "speed only", "same code", "equivalent", "does not compile"
    yield "  ".join([" " * 11, *columns, "share caught"])
    for name, counts in document["tally"].items():
        cells = (f"{counts.get(column, 0):{len(column)}}" for column in columns)
        share = _share(counts.get("caught", 0), sum(counts.get(each, 0) for each in COUNTED))
        yield "  ".join([f"{name:11}", *cells, f"{share:>12}"])
    seconds = sum(mutant["cpu_seconds"] for mutant in document["mutants"])
    yield f"\nSeed {document['seed']}. The mutants took {seconds:.0f} CPU-seconds."
    for name in document["lapsed"]:
        yield f"equivalents.toml names a mutant that no longer exists: {name}"
    yield from _caveats(document)


def of_branches(document: Document) -> Iterator[str]:
    for name, target in document["targets"].items():
        for line in target["unreached"]:
            place = f"{name}/{line['file']}:{line['line']}"
            yield f"{place}: {line['unreached']} of {line['branches']} unreached: {line['source']}"
    for name, target in document["targets"].items():
        reached, total = target["reached"], target["branches"]
        share = _share(reached, total)
        yield f"{name} ({target['setting']}): {reached} of {total} branches reached, {share}"
    yield from _caveats(document)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def _caveats(document: Document) -> Iterator[str]:
    only = f", only {' and '.join(document['subjects'])}" if document["subjects"] else ""
    yield f"Profile {document['profile']}, suite seed {document['suite_seed']}{only}."
    for name, target in document["targets"].items():
        for subject, failure in target["failures"].items():
            yield f"FAILED with no mutation, on {name}: {subject}\n{failure}"
