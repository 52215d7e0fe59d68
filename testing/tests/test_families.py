import subprocess
import sys

import numpy as np
import pytest

from opdock import InputError
from opdock_llm import Model
from opdock_testing import FAMILIES, check_family, running, write_model
from opdock_testing.interrupts import lines_of


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cpu_passes(needs_cpu, family):
    check_family(family, "cpu")


@pytest.mark.parametrize("factor", [1.001, np.nan])
@pytest.mark.parametrize(("phase", "run"), [("prefill", "whole"), ("decode", "token_by_token")])
def test_wrong_logits_fail(monkeypatch, phase, run, factor):
    right = getattr(running, run)
    monkeypatch.setattr(running, run, lambda *arguments: factor * right(*arguments))
    with pytest.raises(AssertionError, match=f"the {phase} logits of llama differ"):
        check_family("llama", "reference")


def test_a_written_model_loads(tmp_path):
    with Model.load(write_model("lfm2", str(tmp_path / "new" / "folder")), "reference") as model:
        assert model.logits([1, 2, 3]).shape == (3, 96)


def test_an_unknown_family_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match="unknown family 'lama'; the families are llama, "):
        check_family("lama", "reference")


def test_it_needs_none_of_the_extras():
    code = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["pytest", "ml_dtypes", "torch", "transformers"]))
import opdock_testing
for module in pkgutil.iter_modules(opdock_testing.__path__, "opdock_testing."):
    importlib.import_module(module.name)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_scenario_is_never_stopped_at_the_tests_own_lines():
    files = {file for file, _ in lines_of(lambda: np.testing.assert_equal(1, 1))}
    assert files
    assert __file__ not in files
