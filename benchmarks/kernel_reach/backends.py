"""All that this tool knows of the CUDA, HIP, OpenCL and Vulkan plugins."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import Any

from opdock import InputError
from opdock.backend import Device, HeadChains, Projections, Step, fusions
from opdock_conformance.stepwise import units
from opdock_simt import planning
from opdock_simt.device import SimtDevice


def program_maker(device: Device) -> tuple[Any, str]:
    """The owner and name of the function that `compile` gives its launches, as a first argument."""
    if isinstance(device, SimtDevice):
        return type(device.runtime), "bind"
    if (module := type(device).__module__).startswith("opdock_vulkan."):
        return importlib.import_module(module), "VulkanProgram"
    raise InputError(f"{device.info.name} is not a device of CUDA, HIP, OpenCL or Vulkan")


def kernels_of(arguments: Sequence[Any]) -> set[Any]:
    """The kernels in a call of the program maker, which may be a method."""
    launches = next(x for x in arguments if isinstance(x, list | tuple))
    return {x.kernel for x in launches}


def shipped(device: Device) -> set[str]:
    """The variants that the device can run, or all of Vulkan's shaders."""
    if isinstance(device, SimtDevice):
        return {str(x) for x in planning.KERNELS if device.runtime.limits.can_run(x)}
    files = (resources.files("opdock_vulkan") / "spirv").iterdir()
    return {f"{file.name.removesuffix('.spv')}()" for file in files}


def fused(steps: Sequence[Step]) -> Iterator[str]:
    """The optional parts of the device's fusion groups, which kernels may take as arguments."""
    for unit in units(steps):
        for _, fusion in fusions(steps[unit.start : unit.stop]) if len(unit) > 1 else ():
            parts = _chains(fusion) if isinstance(fusion, HeadChains) else _projections(fusion)
            yield from (f"fused {part}" for part in parts)


def _names(steps: Iterable[Step | None]) -> str:
    return " + ".join(step.op.name for step in steps if step)


def _projections(fusion: Projections) -> Iterator[str]:
    matmuls = [member.matmul for member in fusion.members]
    run = _names([fusion.residual, fusion.producer, *matmuls[:1]])
    yield f"{run}, of {'one row' if fusion.steps[0].outputs[0].shape[0] == 1 else 'several rows'}"
    if len(matmuls) > 1:
        yield f"{len(matmuls)} x {matmuls[0].op}"
    if len({x.types for x in matmuls}) > 1:
        yield f"{matmuls[0].op} of several types"
    if any(member.bias for member in fusion.members):
        yield f"{matmuls[0].op} + bias"


def _chains(fusion: HeadChains) -> Iterator[str]:
    for chain in fusion.chains:
        yield f"heads: {_names(chain)}"
        if chain.store:
            yield f"heads: a store to {chain.store.types[0]}"
