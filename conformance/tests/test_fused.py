"""The cases of fused runs and of serving must have the shapes that they are there for."""

import numpy as np
import pytest

from opdock import dtypes, ops
from opdock.backend import HeadChains, fusions
from opdock_conformance import search
from opdock_conformance.calls import CallRunner
from opdock_conformance.interpreter import Interpreter
from opdock_conformance.layers import fused, serving

SUBJECTS = {x.name: x for x in (*fused.SUBJECTS, *serving.SUBJECTS)}


def cases(name, profile):
    return search.cases(SUBJECTS[name], profile, seed=0)


def runs(name, profile):
    """What a backend finds in the programs of a subject's cases."""
    found = []

    class Finder(Interpreter):
        def fuse(self, steps):
            found.extend(fusion for _, fusion in fusions(steps))
            return ()

    for case in cases(name, profile):
        with CallRunner(Finder()) as runner:
            runner.compile(case.call, case.followers)
    return found


def shape_of(fusion):
    return " ".join(step.op.name for step in fusion.steps)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("fused norm and matmuls", "binary rms_norm matmul matmul matmul"),
        ("fused gate and matmuls", "glu matmul"),
        ("fused attention and matmul", "attention matmul"),
        ("fused experts", "matmul_experts matmul_experts"),
        ("fused experts", "glu matmul_experts"),
        ("fused heads and caches", "rope rope scatter_rows scatter_rows"),
    ],
)
def test_a_quick_run_has_each_fusion_of_a_layer(name, shape):
    assert shape in map(shape_of, runs(name, "quick"))


@pytest.mark.slow
def test_a_standard_run_fuses_siblings_that_differ_at_both_sizes():
    seen = set()
    for fusion in runs("fused norm and matmuls", "standard"):
        weights = [member.matmul.inputs[1] for member in fusion.members]
        if fusion.residual and len({x.dtype for x in weights}) > 1 < len(
            {x.shape for x in weights}
        ):
            biased = any(member.bias for member in fusion.members)
            seen.add((fusion.producer.outputs[0].shape[0] > 8, biased))
    assert len(seen) == 4


@pytest.mark.slow
def test_a_standard_run_fuses_stores_to_every_type_of_cache():
    chains = [x for x in runs("fused heads and caches", "standard") if isinstance(x, HeadChains)]
    whole = [chain for x in chains for chain in x.chains if chain.rope and chain.store]
    assert {chain.store.types[0] for chain in whole} == {*dtypes.CACHE_TYPES}
    assert {bool(chain.norm) for chain in whole} == {False, True}
    assert {1, 18} <= {len(chain.store.tables[0]) for chain in whole}


@pytest.mark.slow
def test_a_standard_run_has_the_limits_of_serving():
    def positions(call):
        return call.operands["pages"].layout.shape[1] * call.attrs["page_size"]

    wide = [*cases("wide page tables", "standard")]
    spans = [x.operands["spans"].values()[:, 2].max() for x in wide if positions(x) == 1 << 17]
    assert min(spans) < 64 < 8192 < max(spans)

    large = set()
    for call in cases("attention past f16", "standard"):
        with np.errstate(invalid="ignore"):  # Masked cells hold infinities.
            q, values = call.operands["q"].values(), call.operands["values"][0].values()
        for name, x in ("q", q), ("values", values):
            if (abs(x[np.isfinite(x)]) > 65504).any():
                large.add((name, q.shape[-1]))
    assert large == {(name, width) for name in ("q", "values") for width in (64, 128, 256)}

    for call in cases("top_k of a vocabulary", "standard"):
        assert call.op is ops.top_k
        assert call.attrs["k"] >= 64
        assert call.operands["x"].layout.shape[-1] > 100_000


@pytest.mark.slow
def test_a_standard_run_ties_a_weight_of_each_type_at_each_batch_size():
    met = {
        (call.types[1], call.outputs[0].layout.shape[0])
        for case in cases("tied weights", "standard")
        for call in case.followers
        if call.op is ops.matmul and (call.operands["b"],) == case.call.operands["table"]
    }
    assert len(met) == 6 * (len(dtypes.ALL) - 1)
