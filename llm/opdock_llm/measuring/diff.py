"""Holds each op of a real model's run on a device to the reference."""

import numpy as np

from opdock import InputError, open_device
from opdock.backend import Array, Device
from opdock_conformance.cases import ViolationError
from opdock_conformance.stepwise import Compared
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.files import Folder, GgufFile
from opdock_llm.model import open_runner
from opdock_llm.tokenizer import Tokenizer, read_vocabulary

_TEXT = (
    "In 1687 Newton published three laws of motion. The second, F = ma, says that a body's "
    "acceleration is proportional to the force on it. So a 2.5 kg mass pushed with 10 N gains"
)
_RANDOM_TOKENS = 40
_LEEWAY = 4
"""Two correct runs on a device are about as far from each other as from the reference."""


def agrees(
    device: Device, model: str, prompt: str | None, *, kv_type: str, quant: str | None
) -> bool:
    """Prefill a text and decode its last token, and print the first thing that is wrong."""

    def logits(on: Device) -> Array:
        with open_runner(model, on, kv_type=kv_type, quant=quant, vet=False) as (runner, planned):
            *start, last = _tokens(runner, planned.parts.file, prompt)
            sequence = runner.cache.begin()
            return np.stack([runner.extend(sequence, x) for x in (start, [last]) if x], dtype=float)

    name, compared = device.info.name, Compared(device)
    try:
        stepwise = logits(compared)
    except ViolationError as violation:
        print(f"{name} departs from the reference at {violation}")
        return False
    if not compared.steps:
        raise InputError(f"{name} declines every op of this model; see `opdock plan`")
    print(
        f"{name}: all {compared.steps:,} ops that it ran are within their bounds; "
        f"the worst error is {compared.worst:.2f} of its bound",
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


def _tokens(runner: ModelRunner, file: GgufFile | Folder, prompt: str | None) -> list[int]:
    size, context = runner.architecture.vocab_size, runner.architecture.context_length
    try:
        tokens = Tokenizer(read_vocabulary(file)).encode(_TEXT if prompt is None else prompt)
    except InputError:
        if prompt is not None:
            raise
        tokens = np.random.default_rng(0).integers(size, size=_RANDOM_TOKENS).tolist()
    if not tokens:
        raise InputError("the prompt is empty")
    if prompt is not None and len(tokens) > context:
        raise InputError(f"{len(tokens)} tokens exceed the model's context of {context}")
    return tokens[:context]
