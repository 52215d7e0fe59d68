"""Chooses the tile of each large matmul, by timing the candidates on zeros of a like shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from time import perf_counter

import numpy as np

from opdock import DType, ops
from opdock.backend import Buffer, Program, Step, Supported, Tuner, View
from opdock.dtypes import f32, i32
from opdock_vulkan import packing, planning
from opdock_vulkan.abilities import Abilities, ShapeClass
from opdock_vulkan.buffers import Store
from opdock_vulkan.context import Context
from opdock_vulkan.pipelines import Pipelines
from opdock_vulkan.planning import matmul, tiles
from opdock_vulkan.program import VulkanProgram
from opdock_vulkan.spirv import shader

_LEAST_WORK = 1 << 26
"""The multiply-adds of the smallest matmul that is worth tuning."""
_MOST_REPEATS = 4
"""A timed run repeats the matmul, so that its submission and its wait count for less."""


class TileTuner:
    def __init__(self, context: Context, store: Store, pipelines: Pipelines) -> None:
        self._context, self._store, self._pipelines = context, store, pipelines
        self._abilities = context.hardware.abilities
        self._tuner_of = functools.cache(
            lambda name: Tuner(store.allocator.info, shader(name).code)
        )

    def abilities_for(self, steps: Sequence[Step]) -> Abilities:
        """The device's abilities, with the best tile for each of these steps that is worth it."""
        chosen: dict[ShapeClass, int] = {}
        for step in filter(self._is_worth_tuning, steps):
            if (shape := tiles.shape_class(step, self._abilities)) not in chosen:
                chosen[shape] = self._choose(shape, tiles.sides(step, self._abilities))
        return replace(self._abilities, tuned_sides=chosen)

    def _is_worth_tuning(self, step: Step) -> bool:
        if not self._abilities.tunes or step.op not in (ops.matmul, ops.matmul_experts):
            return False
        work = math.prod(step.outputs[0].shape) * step.inputs[0].shape[-1]
        return (
            work >= _LEAST_WORK
            and not matmul.has_few_rows(step)
            and isinstance(planning.supports(step, self._abilities), Supported)
            and tiles.shape_class(step, self._abilities).rows > tiles.SMALLEST_SIDE
        )

    def _choose(self, shape: ShapeClass, sides: list[int]) -> int:
        # The first wins a tie, and serves if there is no memory for a trial.
        sides = sorted(sides, key=lambda side: (-shape.rows % side, -side))
        with ExitStack() as stack:
            trial = functools.cache(lambda: self._trial(shape, stack))

            @functools.cache
            def program(side: int) -> Program:
                return stack.enter_context(closing(self._compile(trial(), side)))

            def measure(side: int) -> float:
                run, start = program(side).run, perf_counter()
                run().wait()
                return perf_counter() - start

            return self._tuner_of(shape.shader).choose(repr(shape), sides, measure)

    def _compile(self, step: Step, side: int) -> Program:
        forced = {tiles.shape_class(step, self._abilities): side}
        dispatches = planning.dispatches(step, replace(self._abilities, tuned_sides=forced))
        work = sum(each.groups * each.work for each in dispatches)
        repeats = max(1, min(_MOST_REPEATS, self._abilities.submission_work // work))
        return VulkanProgram(dispatches * repeats, self._context, self._store, self._pipelines)

    def _trial(self, shape: ShapeClass, stack: ExitStack) -> Step:
        """A step of the class. Its memory, under 64 MiB, lasts as long as `stack`."""

        def zeros(size: int) -> Buffer:
            buffer = stack.enter_context(closing(self._store.allocate(size, "scratch")))
            buffer.write(0, np.zeros(size, np.uint8))  # A stray NaN would take a slow path.
            return buffer

        def array(dtype: DType, *extents: int) -> View:
            return View.dense(zeros(dtype.nbytes(math.prod(extents))), 0, dtype, extents)

        outer = (tiles.CLASS_ROWS, 1) if shape.experts else (shape.rows,)
        a, out = array(f32, *outer, shape.depth), array(f32, *outer, shape.columns)
        weights = View.dense(a.buffer, 0, shape.dtype, (shape.columns, shape.depth))
        step = Step(ops.matmul, (), (a, weights), (out,), {})
        weights = replace(weights, packing=packing.choose(step, weights) if shape.packed else None)
        weights = replace(weights, buffer=zeros(weights.end))
        step = replace(step, inputs=(a, weights))
        if shape.experts:
            count, ids = tiles.CLASS_ROWS // shape.rows, array(i32, *outer)
            chosen = np.random.default_rng(0).integers(count, size=outer[0], dtype=np.int32)
            ids.buffer.write(0, chosen.view(np.uint8))
            alike = replace(weights, shape=(count, *weights.shape), strides=(0, *weights.strides))
            step = Step(ops.matmul_experts, ((alike,),), (a, ids), (out,), {})
        answer = planning.supports(step, self._abilities)
        assert isinstance(answer, Supported)
        return replace(step, workspace=array(i32, answer.workspace // 4 + 1))
