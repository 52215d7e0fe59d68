"""Holds each op of a real model's run on a device to the reference."""

import numpy as np

from opdock import InputError, open_device
from opdock.backend import Array, Device
from opdock_conformance.cases import ViolationError
from opdock_conformance.real_models.comparing import Compared, Findings
from opdock_conformance.real_models.differences import describe
from opdock_llm.measuring.batches import prompt_tokens
from opdock_llm.model import open_runner

_LEEWAY = 4
"""Two correct runs on a device are about as far from each other as from the reference."""


def agrees(
    device: Device, model: str, prompt: str | None, *, kv_type: str, quant: str | None
) -> bool:
    """Prefill a text and decode its last token, and print each distinct thing that is wrong."""

    def logits(on: Device) -> Array:
        with open_runner(model, on, kv_type=kv_type, quant=quant, vet=False) as (runner, planned):
            *start, last = prompt_tokens(planned, prompt)
            sequence = runner.cache.begin()
            return np.stack([runner.extend(sequence, x) for x in (start, [last]) if x], dtype=float)

    name, findings = device.info.name, Findings()
    compared = Compared(device, findings)
    try:
        stepwise = logits(compared)
    except ViolationError as violation:
        findings.lost(violation)
    finally:  # What was found is shown even after Ctrl-C.
        for paragraph in describe(findings.differences):
            print(f"{name} departs from the reference at {paragraph}\n", flush=True)
    if findings.differences:
        return False
    if not compared.steps:
        raise InputError(f"{name} declines every op of this model; see `opdock plan`")
    print(
        f"{name}: all {compared.steps:,} ops that it ran are within their bounds; "
        f"the worst error is {findings.worst:.2f} of its bound",
        flush=True,
    )
    with open_device("reference") as reference:
        expected = logits(reference)
    apart, whole = _distance(stepwise, expected), _distance(logits(device), expected)
    print(
        f"logits, in relative L2 from the reference: {apart:.1e} op by op, {whole:.1e} as programs"
    )
    if not whole <= _LEEWAY * max(apart, float(np.finfo(np.float32).eps)):
        print(
            f"{name} departs when it runs whole programs, so look to its barriers, fusion and "
            f"caches: opdock conform {name} --layer graphs --layer protocol"
        )
        return False
    return True


def _distance(got: Array, expected: Array) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
