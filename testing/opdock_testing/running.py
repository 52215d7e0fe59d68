"""Runs a model for its logits, and compares logits."""

from pathlib import Path
from typing import Any

import numpy as np

from opdock_llm import Model
from opdock_llm.model import open_runner
from opdock_llm.model.devices import Devices
from opdock_testing.folders import Array

TOLERANCE = 1e-4
"""The `distance` that is allowed to a device that computes in f32."""
TOKENS: list[int] = np.random.RandomState(0).randint(3, 90, 24).tolist()


def distance(logits: Array, expected: Array) -> float:
    """The relative error in the L2 norm."""
    return float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))


def whole(path: Path, device: Devices = "cpu", tokens: list[int] = TOKENS, **options: Any) -> Array:
    """The logits after each token, from one prefill of all of them."""
    with Model.load(path, device, kv_type="f32", threads=1, **options) as model:
        return model.logits(tokens)


def token_by_token(path: Path, device: Devices = "cpu", tokens: list[int] = TOKENS) -> Array:
    """The logits after each token, from one decode step for each."""
    with open_runner(path, device, kv_type="f32", threads=1) as (runner, _):
        sequence = runner.cache.begin()
        return np.stack([runner.extend(sequence, [token]) for token in tokens])
