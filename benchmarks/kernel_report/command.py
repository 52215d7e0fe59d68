"""Count what Llama-3-8B in Q4_K_M would ask of each GPU backend, with no GPU.

It exits with 1 if a target is missed, or a kernel of its steps spills.
"""

import argparse
import json
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from opdock.backend import host_cpus
from opdock_testing.generated import LLAMA_3_8B

from . import kernels, steps, tables, targets
from .gpus import GPUS, Gpu
from .ledger import Tally

_BACKENDS = list(dict.fromkeys(gpu.backend for gpu in GPUS))


def main() -> int:
    parser = argparse.ArgumentParser("kernel_report", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON, by backend")
    add("--backend", action="append", choices=_BACKENDS, help="only this one; may repeat")
    add(
        "--only",
        choices=("steps", "kernels"),
        help="steps: compile nothing; kernels: serve no traffic",
    )
    options = parser.parse_args()
    backends = options.backend or _BACKENDS
    for name in backends:
        if not find_spec(f"opdock_{name}") or (name == "vulkan" and not find_spec("vulkan")):
            parser.error(f"the {name} plugin is not installed: run `pip install ./plugins/{name}`")

    with ThreadPoolExecutor(host_cpus()) as pool:
        jobs: dict[str, dict[Gpu, Future[steps.Steps]]] = {name: {} for name in backends}
        for gpu in (gpu for gpu in GPUS if gpu.backend in backends):
            first = not jobs[gpu.backend]
            if first or options.only != "steps":
                plans = first and options.only != "kernels"
                jobs[gpu.backend][gpu] = pool.submit(steps.count, gpu, LLAMA_3_8B, plans=plans)
        reports = {
            name: report({gpu: job.result() for gpu, job in own.items()}, options.only != "steps")
            for name, own in jobs.items()
        }
    if options.json:
        print(json.dumps(reports, indent=2))
    else:
        tables.show(reports)
    for name, each in reports.items():
        for message in each["missing"]:
            print(f"{name}: some figures are left out, as {message}", file=sys.stderr)
    return int(any(each["missed"] for each in reports.values()))


def report(counted: dict[Gpu, steps.Steps], compiles: bool) -> dict[str, Any]:
    """One backend's figures."""
    (gpu, first), *_ = counted.items()
    figures: dict[str, Any] = {
        "gpu": gpu._asdict(),
        "launches_per_token": first.decode.launches.total(),
        "host_bytes_per_token": first.decode.bytes_to_host,
        "device_bytes_per_token": first.decode.bytes_to_device,
        "decode": _step(first.decode),
        "prefill": _step(first.prefill),
        "plans": {when: asdict(plans) for when, plans in first.plans.items()},
    }
    missing: set[str] = set()
    if compiles:
        found = {x.architecture: kernels.inspect(x, own, missing) for x, own in counted.items()}
        worst = {target: targets.instructions_per_weight(own) for target, own in found.items()}
        figures |= {"instructions_per_weight": worst, "kernels": found}
    missed = [figure.name for figure in targets.figures(figures) if figure.missed]
    return figures | {"missed": missed, "missing": sorted(missing)}


def _step(tally: Tally) -> dict[str, object]:
    figures = vars(tally) | {"launches": tally.launches.total()}
    return figures | {"launches_by_kernel": dict(tally.launches.most_common())}
