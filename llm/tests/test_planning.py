"""Loading is three steps: open, a `plan_memory` that changes nothing, and a build that obeys it."""

import dataclasses

import numpy as np
import pytest

from opdock import OutOfMemoryError, open_device
from opdock.simulated import Wrapper
from opdock_llm import Drafting
from opdock_llm.engine.building import build
from opdock_llm.planning.limits import Limits
from opdock_llm.planning.parts import open_parts
from opdock_llm.planning.placement import Placement
from opdock_llm.planning.planner import plan_memory
from opdock_llm.planning.report import describe_memory
from opdock_testing.cases import FAMILIES, folder_of
from opdock_testing.running import TOKENS

pytestmark = pytest.mark.usefixtures("needs_cpu")


class Untouchable(Wrapper):
    def allocate(self, size, purpose):
        raise AssertionError("planning allocated")

    def compile(self, steps):
        raise AssertionError("planning compiled")


@pytest.fixture
def parts(tmp_path):
    drafting = Drafting(model=folder_of(tmp_path / "draft", FAMILIES["llama"]), ngram=True)
    return open_parts(folder_of(tmp_path / "model", FAMILIES["qwen35"]), drafting=drafting)


def test_planning_touches_no_device_and_leaves_nothing_for_the_next_plan(parts):
    def described(limits, placement):
        return describe_memory(plan_memory(parts, [first, second], [], limits, placement))

    with (
        Untouchable(open_device("cpu+capped=8")) as first,
        Untouchable(open_device("cpu+capped=8")) as second,
    ):
        attributes, limits = dict(vars(parts.architecture)), Limits(state_budget=1 << 20)
        before = described(limits, Placement())
        assert described(limits, Placement(split_mode="tensor")) != before
        with pytest.raises(OutOfMemoryError):
            described(Limits(state_budget=1 << 30), Placement())
        assert described(limits, Placement()) == before
        assert vars(parts.architecture) == attributes


def test_the_engine_obeys_a_frozen_plan_which_can_be_built_again(parts):
    with open_device("cpu", threads=1) as device:
        plan = plan_memory(parts, [device], [], Limits(context=100, parallel=2), Placement())
        with pytest.raises(dataclasses.FrozenInstanceError):
            plan.model.chunk = 1
        logits = []
        for _ in range(2):
            engine = build(parts, plan)
            assert (engine.context_length, engine.parallel) == (100, 2)
            assert engine.state_budget == plan.model.budget.total + plan.draft_model.budget.total
            logits.append(engine.logits(TOKENS))
            engine.close()
        np.testing.assert_array_equal(*logits)
