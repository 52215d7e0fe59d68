"""Holds each op of a real model's run on a device to the reference."""

import numpy as np

from opdock import InputError, UnavailableError, open_device
from opdock.backend import Array, Device, Precision
from opdock_conformance.automatic import is_host_trouble
from opdock_conformance.cases import ViolationError
from opdock_conformance.real_models.comparing import Compared, Findings
from opdock_conformance.real_models.differences import describe
from opdock_llm.measuring.batches import prompt_tokens
from opdock_llm.model import open_runner

_LEEWAY = 4
"""Two correct runs on a device are about as far from each other as from the reference."""
_LOST = 1.0
"""Zeros are this far from the reference, so such logits are wrong whatever each step is allowed."""


def agrees(
    device: Device, model: str, prompt: str | None, *, kv_type: str, quant: str | None
) -> bool:
    """Prefill a text and decode its last token, and print each distinct thing that is wrong."""

    def logits(on: Device, kv_type: str = kv_type) -> Array:
        with open_runner(model, on, kv_type=kv_type, quant=quant, vet=False) as (runner, planned):
            *start, last = prompt_tokens(planned, prompt)
            sequence = runner.cache.begin()
            return np.stack([runner.extend(sequence, x) for x in (start, [last]) if x], dtype=float)

    name, findings = device.info.name, Findings()
    compared = Compared(device, findings)
    try:
        stepwise = logits(compared)
    except ViolationError as violation:
        if is_host_trouble(violation):
            raise UnavailableError(f"the check could not go on: {violation}") from None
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
    if not np.isfinite(expected).all():
        raise InputError(
            "the reference's logits are not finite either, so the model overflows on any device"
            + "; try --kv-type f32" * (kv_type != "f32")
        )
    apart, whole = _distance(stepwise, expected), _distance(logits(device), expected)
    print(
        f"logits, in relative L2 from the reference: {apart:.1e} op by op, {whole:.1e} as programs"
    )
    if not apart < _LOST:
        print(
            f"nothing of the result is left, so this model does not suit the numerics of {name}: "
            + "; ".join(sorted(map(str, compared.declared)))
        )
        return False
    allowed = _LEEWAY * max([apart, *map(_ulp, compared.declared)])
    if whole > allowed and kv_type != "f32":
        # A last bit can tip the rounding of a cached key or value in one run and not in the other.
        with open_device("reference") as reference:
            allowed = _distance(logits(reference, "f32"), expected)
    if not whole <= allowed:
        print(
            f"{name} departs when it runs whole programs, so look to its barriers, fusion and "
            f"caches: opdock conform {name} --layer graphs --layer protocol"
        )
        return False
    return True


def _ulp(precision: Precision) -> float:
    """One ULP of its coarsest float type, which a compiler may use only in whole programs."""
    types = precision.result, "f32" if precision.kind == "int8" else precision.kind
    return max(Precision(each, accumulator=each).ulp for each in types)


def _distance(got: Array, expected: Array) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
