"""Checks a device on a tiny model of each family, against logits recorded from transformers."""

import os
import tempfile
from pathlib import Path

from opdock import InputError
from opdock_llm.model.devices import Devices
from opdock_testing import cases, running

FAMILIES = tuple(cases.FAMILIES)
"""The names of the tiny models, one for each family."""


def write_model(family: str, folder: str | os.PathLike[str]) -> Path:
    """Write the family's tiny random model into `folder`, in Hugging Face form, and give its path.

    It has a vocabulary of 96 ids and no tokenizer.
    """
    if family not in FAMILIES:
        raise InputError(f"unknown family {family!r}; the families are {', '.join(FAMILIES)}")
    Path(folder).mkdir(parents=True, exist_ok=True)
    return cases.folder_of(Path(folder), cases.FAMILIES[family])


def check_family(family: str, device: Devices, *, tolerance: float = running.TOLERANCE) -> None:
    """Raise AssertionError unless `device` gives the recorded logits, in prefill and in decode."""
    __tracebackhide__ = True  # pytest then shows the caller's line.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = write_model(family, folder)
        for phase, run in ("prefill", running.whole), ("decode", running.token_by_token):
            error = running.distance(cases.summary(run(path, device)), cases.recorded(family))
            if not error < tolerance:  # A NaN fails too.
                raise AssertionError(
                    f"the {phase} logits of {family} differ from those of transformers "
                    f"by {error:.2g}, and the tolerance is {tolerance:g}"
                )
