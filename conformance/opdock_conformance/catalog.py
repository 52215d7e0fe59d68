"""Every op and subject that can be checked: the built-in ones, and then those of other packages.

Another package's op may itself be wrong. So one whose strategy is broken is left out, and no
subject of one is in `layers.SUBJECTS`, on which verdicts and the automatic checks rest.
"""

import functools
import pickle
from dataclasses import dataclass, field

from opdock import InputError, Scheduler, installed, ops
from opdock.backend import Declined, Step, Supported
from opdock_conformance.cases import Subject, ViolationError
from opdock_conformance.combinations.dimensions import VARIANT, Row
from opdock_conformance.drawing import Plainest
from opdock_conformance.interpreter import Interpreter
from opdock_conformance.layers import SUBJECTS, subjects_of
from opdock_conformance.specs import OpStrategy
from opdock_conformance.strategies import STRATEGIES, WITH_OPTIONAL_INPUTS
from opdock_conformance.strategies.base import Strategy
from opdock_conformance.strategies.declared import strategy_of


@dataclass
class _Added:
    strategies: dict[str, Strategy] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def subjects() -> tuple[Subject, ...]:
    """Those of a whole run, in order."""
    return (*SUBJECTS, *_added_subjects())


def problems() -> list[str]:
    """Why each plugin's hook, or strategy, was left out."""
    return _added().problems


def strategy_named(name: str) -> Strategy:
    """The strategy with this `name`. Only a dotted name loads those of other packages."""
    if name in WITH_OPTIONAL_INPUTS:
        return WITH_OPTIONAL_INPUTS[name]
    if "." not in name:
        return next(each for each in STRATEGIES if each.op is ops.named(name))
    if (strategy := _added().strategies.get(name)) is None:
        known = f"; they have {', '.join(_added().strategies)}" * bool(_added().strategies)
        causes = "".join(f"; {problem}" for problem in problems())
        raise InputError(f"no installed package has a strategy for the op {name!r}{known}{causes}")
    return strategy


def op_named(name: str) -> ops.Op:
    return strategy_named(name).op


@functools.cache
def _added_subjects() -> list[Subject]:
    return [x for each in _added().strategies.values() for x in subjects_of(each)]


@functools.cache
def _added() -> _Added:
    added, registry = _Added(), installed()
    earlier = dict(registry.problems)
    for declared in registry.collect("opdock_strategies", _check_type):
        name = declared.op.name
        try:
            if name in added.strategies:
                raise InputError("it has one already")
            added.strategies[name] = _tried(strategy_of(declared))
        except Exception as error:
            cause = str(error) if isinstance(error, InputError) else repr(error)
            added.problems.append(f"a strategy for {name} is left out: {cause}")
    added.problems += (
        f"`opdock_strategies` of the plugin {plugin} is broken: {problem}"
        for plugin, problem in registry.problems.items()
        if problem != earlier.get(plugin)
    )
    return added


def _check_type(declared: object) -> None:
    if not isinstance(declared, OpStrategy) or not isinstance(declared.op, ops.Op):
        raise InputError(f"it gave {declared!r:.80}, not an OpStrategy of an instance of an op")
    if "." not in declared.op.name:
        raise InputError(f"{declared.op} is built in, and has its own strategy")


class _Lacking(Interpreter):
    """Has every op but one."""

    def __init__(self, op: ops.Op) -> None:
        super().__init__()
        self._op = op

    def supports(self, step: Step) -> Supported | Declined:
        return Declined("by choice") if step.op is self._op else Supported()


def _tried(strategy: Strategy) -> Strategy:
    """Try the simplest call of each variant, so that a slip in it is blamed on no device."""
    pickle.dumps(strategy.op)  # Cases go to the device's process.
    for variant, family in strategy.families.items():
        call = strategy.call(Plainest(), Row(family.space.plain({VARIANT: variant})))
        graph = call.graph()
        if [node.op for node in graph.nodes] != [strategy.op]:
            raise InputError("its `__call__` must add one call, of the op itself")
        if isinstance(answer := call.attempt(Interpreter()), ViolationError):
            raise InputError(f"its own reference fails {call.heading()}: {answer}")
        if type(strategy.op).decompose is not ops.Op.decompose:
            with Scheduler(_Lacking(strategy.op)) as scheduler:
                scheduler.schedule(graph)
    return strategy
