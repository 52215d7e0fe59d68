"""The ways in which the architectures' tests run a model."""

import numpy as np

from opdock_llm import Model
from opdock_llm.model import open_runner

TOLERANCE = 1e-4
TOKENS = np.random.RandomState(0).randint(3, 90, 24).tolist()


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def whole(path, device="cpu", tokens=TOKENS, **options):
    with Model.load(path, device, kv_type="f32", threads=1, **options) as model:
        return model.logits(tokens)


def token_by_token(path, device="cpu", tokens=TOKENS):
    with open_runner(path, device, kv_type="f32", threads=1) as (runner, _):
        sequence = runner.cache.begin()
        return np.stack([runner.extend(sequence, [token]) for token in tokens])
