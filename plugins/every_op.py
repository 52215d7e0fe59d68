"""Runs a few seeded cases of every op on a device: `python plugins/every_op.py DEVICE`.

It is the plugins' quick test, beside the slow ones that run the whole conformance suite. A
software driver spends its time compiling, so the ops with large kernels get only some types.
"""

import sys
from dataclasses import replace

from opdock import ops
from opdock_conformance.cases import Subject
from opdock_conformance.checker import run
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.results import Settings

LARGE_OPS = "matmul", "matmul_experts", "attention"
LARGE_SUBJECTS = (
    *("matmul f16", "matmul q4_0", "matmul_experts q8_0"),
    *("attention q4_0", "attention f16 sinks"),
)
SKIPPED_TYPES = "iq1_s", "iq1_m", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"
"""Each type with a grid compiles a kernel of its own, so IQ2_XXS stands for these."""


def is_chosen(subject: Subject) -> bool:
    if subject.layer == "ops":
        return subject.op not in LARGE_OPS or subject.name in LARGE_SUBJECTS
    if subject.layer == "claims":  # The gathers unpack the rarer weight types.
        sampled = subject.name in (f"gather_rows {subject.dtype}", "timing")
        return sampled and str(subject.dtype) not in SKIPPED_TYPES
    return subject.name in ("chains", "dialogue", "leaks")


def main(device: str) -> None:
    # A share of at most 1 is up to four cases, and each case may compile another kernel.
    subjects = [replace(x, share=min(x.share, 1)) for x in SUBJECTS if is_chosen(x)]
    report = run(device, subjects, Settings("first use", seed=0, timeout=300))
    failures = [f"{x.subject}: {x.failure.message}" for x in report.results if x.failure]
    native = {x.subject.op for x in report.results if x.routes["native"]}
    failures += [f"{op} did not run natively" for op in ops.ALL if op.name not in native]
    if not any(x.subject.name == "timing" and x.status == "passed" for x in report.results):
        failures.append("it did not time its steps")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main(sys.argv[1])
