"""Backends with one fault each, of the kinds that real ones have shipped. They test the suite."""

from opdock.backend import Device
from opdock_conformance.interpreter import Interpreter
from opdock_conformance.mutants import (
    addressing,
    attention,
    claims,
    fused,
    joint,
    numerics,
    programs,
)
from opdock_conformance.mutants.base import Mutant

MUTANTS = {
    value.name: value
    for module in (addressing, numerics, attention, programs, fused, claims, joint)
    for value in vars(module).values()
    if isinstance(value, Mutant)
}

PREVENTED = {
    "a strided view crosses devices into too little space": (
        "test_any_graph_over_any_mix_of_devices_equals_numpy"
    ),
    "the output of a declared group lands on its input": (
        "test_a_group_keeps_its_inputs_until_it_ends"
    ),
    "the host rewrites inputs that a pending run reads": (
        "test_the_next_inputs_do_not_overtake_a_pending_run"
    ),
    "a tensor past the largest buffer is left unallocated": (
        "test_weights_and_scratch_are_split_to_fit_the_largest_buffer"
    ),
    "an allocation or a copy is empty": "test_no_device_sees_an_empty_allocation_copy_or_step",
}
"""Faults that no backend can have, each with the core's test that shows it."""


def open_mutant(name: str) -> Device:
    device = MUTANTS[name].make()
    if isinstance(device, Interpreter):
        device.opener = MUTANTS[name].make
    return device
