"""Runs a workload's samples on a device, in the layouts, packings and groups of the real plans."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from opdock import Placeholder
from opdock.backend import Buffer, Bytes, Device, Precision, Step, Supported, View
from opdock.dtypes import i32
from opdock.simulated import Wrapper
from opdock_conformance.audit import Audited, check_changes
from opdock_conformance.cases import Case, NotRunError, Outcome, ViolationError, blame
from opdock_conformance.isolation import open_unvetted
from opdock_conformance.numerics import without_int8
from opdock_conformance.operands import poison
from opdock_conformance.stepwise import grouped, overlap, signature, writes
from opdock_conformance.workloads.judging import References, judge_step
from opdock_conformance.workloads.operands import fill, purpose, source_of
from opdock_conformance.workloads.recipes import LOSSLESS, Trial, recipe_for

Sample: TypeAlias = Sequence[Step]
Watch: TypeAlias = Callable[[], AbstractContextManager[object]]
"""Gives the block within which the device compiles or runs, and the host only waits."""

_LARGEST = 3e4
"""An operand that an earlier step made larger than this is ill-scaled, and says nothing."""


@dataclass(frozen=True, eq=False)
class Rehearsal(Case, saved=False):
    """One sample, as a case for a device that is wrapped in a `Stage`."""

    sample: Sample

    def check(self, device: Device) -> Outcome:
        assert isinstance(device, Stage)
        return device.play(self.sample)

    def __str__(self) -> str:
        label = self.sample[0].label
        return " fused with ".join(map(signature, self.sample)) + f", with {label}" * bool(label)


def rehearsals(samples: Iterable[Sample]) -> list[Rehearsal]:
    """In an order that keeps together the samples that read the same weights."""
    alike: defaultdict[Hashable, list[Sample]] = defaultdict(list)
    for sample in samples:
        alike[_weights_key(sample)].append(sample)
    return [Rehearsal(sample) for group in alike.values() for sample in group]


class Stage(Wrapper):
    """A device that keeps a sample's weights for the next, as they are slow to make and load."""

    def __init__(self, inner: Device, watch: Watch = nullcontext) -> None:
        super().__init__(inner)
        self._key: Hashable = None
        self._watch, self._player = watch, _Player(inner, watch)

    @classmethod
    def open(cls, name: str) -> Self:
        return cls(open_unvetted(name))

    def play(self, sample: Sample) -> Outcome:
        """Run a sample several times, and raise a `ViolationError` if it is ever wrong."""
        if (key := _weights_key(sample)) != self._key:
            self.clear()
            self._key = key
        try:
            return self._player.play(sample)
        except ViolationError as violation:
            if not violation.picture:  # It may have failed with its weights half loaded.
                self._key = None
            raise

    def clear(self) -> None:
        """Free the weights that it keeps."""
        self._player.close()
        self._key, self._player = None, _Player(self.inner, self._watch)

    def close(self) -> None:
        self._player.close()
        super().close()


class _Player:
    """Runs samples that share their weights. Each device buffer has a copy on the host."""

    def __init__(self, device: Device, watch: Watch) -> None:
        self._device, self._watch = Audited(device), watch
        self._references: References = {}
        self._buffers: dict[Buffer, Buffer] = {}
        self._host: dict[Buffer, Bytes] = {}
        self._packed: dict[View, Bytes] = {}
        """The plain bytes of each packed weight."""
        self._weights = ExitStack()

    def play(self, sample: Sample) -> Outcome:
        with ExitStack() as stack:
            steps, precisions = self._prepared(sample)
            self._allocate(steps, stack)
            with self._watch():
                program = stack.enter_context(closing(self._device.compile(self._bound(steps))))
            worst = 0.0
            for number, flavour in enumerate(_flavours(steps)):
                self._write_operands(
                    steps, Trial(np.random.default_rng(1 + number), number, flavour)
                )
                with blame("the run"), self._watch():
                    program.run().wait()
                worst = max([worst, *self._judge(steps, precisions, flavour)])
            return Outcome(precisions=tuple(map(str, precisions)), worst=worst)

    def close(self) -> None:
        self._weights.close()

    def _prepared(self, sample: Sample) -> tuple[list[Step], list[Precision]]:
        """The steps with their workspaces and groups, and the precision declared for each."""
        steps, precisions = [], []
        for at, step in enumerate(sample):
            if not isinstance(answer := self._device.supports(step), Supported):
                raise NotRunError("declined")
            words = -(-answer.workspace // i32.block_bytes)
            workspace = View.dense(Placeholder("scratch", -1 - at), 0, i32, (words,))
            steps.append(replace(step, workspace=workspace if words else None))
            precisions.append(answer.precision)
        return grouped(steps, self._device.fuse(steps)), precisions

    def _allocate(self, steps: Sample, stack: ExitStack) -> None:
        """Weights stay for the later samples, and `stack` frees the rest."""
        sizes: dict[Placeholder, int] = {}
        for view in (view for step in steps for view in (*step.reads, *step.writes)):
            assert isinstance(view.buffer, Placeholder)
            sizes[view.buffer] = max(sizes.get(view.buffer, 1), view.end)
        fresh = [x for x in sizes if x.purpose != "weight" or x not in self._buffers]
        for placeholder in fresh:
            owner = self._weights if placeholder.purpose == "weight" else stack
            buffer = self._device.allocate(sizes[placeholder], placeholder.purpose)
            self._buffers[placeholder] = owner.enter_context(closing(buffer))
            _, size_with_guard, _ = self._device.buffers[id(buffer)]
            self._host[placeholder] = poison(size_with_guard, placeholder.number)
        weights = [x for x in fresh if x.purpose == "weight"]
        self._write(steps, weights, Trial(np.random.default_rng(0), 0, "normal"))

    def _bound(self, steps: Sample) -> list[Step]:
        def bind(view: View) -> View:
            return replace(view, buffer=self._buffers[view.buffer])

        return [replace(x.map(bind), workspace=x.workspace and bind(x.workspace)) for x in steps]

    def _write_operands(self, steps: Sample, trial: Trial) -> None:
        views = (view for step in steps for view in (*step.reads, *step.writes))
        placeholders = list(dict.fromkeys(x.buffer for x in views if purpose(x) != "weight"))
        for tag, placeholder in enumerate(placeholders):
            self._host[placeholder] = poison(len(self._host[placeholder]), tag)
        self._write(steps, placeholders, trial)

    def _write(self, steps: Sample, placeholders: Sequence[Buffer], trial: Trial) -> None:
        """Fill the operands that lie in these buffers, and send the buffers to the device."""
        packed: dict[Buffer, View] = {}
        for at, step in enumerate(steps):
            for position, views in enumerate(step.operands):
                if views[0].buffer in placeholders and not overlap(views, writes(steps[:at])):
                    packed |= {view.buffer: view for view in views if view.packing}
                    memory = {view: self._raw(view, self._host) for view in views}
                    if source_of(views[0]):
                        self._read_weight(views)
                    else:
                        fill(trial, step, position, memory)
        for placeholder in placeholders:
            buffer = self._buffers[placeholder]
            if view := packed.get(placeholder):
                plain = self._packed[view].reshape(*view.shape[:-1], -1)
                self._device.pack(plain, replace(view, buffer=buffer))
            else:
                with blame("`write`"):
                    buffer.write(0, self._host[placeholder])

    def _read_weight(self, segments: Sequence[View]) -> None:
        for view in segments:
            source = source_of(view)
            assert source
            if view.packing:
                self._packed[view] = source().reshape(self._packed[view].shape)
            else:
                self._host[view.buffer][: view.end] = source().reshape(-1)[: view.end]

    def _judge(self, steps: Sample, precisions: list[Precision], flavour: str) -> Iterator[float]:
        before, after, bound = self._host, dict(self._host), self._bound(steps)
        for placeholder in {view.buffer for view in writes(steps)}:
            assert isinstance(placeholder, Placeholder)
            buffer = self._buffers[placeholder]
            with blame("`read`"):
                after[placeholder] = buffer.read(0, len(before[placeholder]))
            changed = (after[placeholder] != before[placeholder]).view(np.uint8)
            check_changes(changed, buffer, placeholder.purpose, bound)

        for at, (step, precision) in enumerate(zip(steps, precisions, strict=True)):
            earlier = writes(steps[:at])
            made = {n for n, views in enumerate(step.operands) if overlap(views, earlier)}
            operands = [
                [self._raw(view, after if n in made else before) for view in views]
                for n, views in enumerate(step.operands)
            ]
            # Every step is also a sample on its own, so one that a group obscures is left out here.
            overwritten = overlap((*step.reads, *step.writes), writes(steps[at + 1 :]))
            wild = any(_ill_scaled(step.operands[n][0], after) for n in made)
            if overwritten or wild or made & recipe_for(step).makers(step).keys():
                continue
            if flavour in LOSSLESS and not made:
                precision = without_int8(precision)
            results = [[view.raw(after[view.buffer]) for view in x] for x in step.results]
            yield judge_step(step, operands, results, precision, references=self._references)

    def _raw(self, view: View, memory: dict[Buffer, Bytes]) -> Bytes:
        if not view.packing:
            return view.raw(memory[view.buffer])
        if view not in self._packed:
            blocks = view.shape[-1] // view.dtype.block, view.dtype.block_bytes
            self._packed[view] = np.empty((*view.shape[:-1], *blocks), np.uint8)
        return self._packed[view]


def _weights_key(sample: Sample) -> Hashable:
    weights = tuple(x for step in sample for x in step.reads if purpose(x) == "weight")
    return tuple(step.op.name for step in sample), weights


def _flavours(steps: Sample) -> Sequence[str]:
    """The kinds of activations to try. A group needs fewer, as each step is also tried alone."""
    alone = recipe_for(steps[0]).flavours(steps[0])
    return alone if len(steps) == 1 else ["normal", *{LOSSLESS[-1]}.intersection(alone)]


def _ill_scaled(view: View, memory: dict[Buffer, Bytes]) -> bool:
    return view.dtype is not i32 and not (abs(view.load(memory[view.buffer])) < _LARGEST).all()
