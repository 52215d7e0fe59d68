"""The conformance suite, as this tool runs it. No other module here knows how it works."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.metadata import version

from opdock_conformance.cases import Subject, ViolationError
from opdock_conformance.isolation import Isolated
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.runner import Examiner

from . import toolchain
from .targets import Opener, Target

_CODE = (
    "conformance/opdock_conformance/*.py",
    "conformance/opdock_conformance/combinations/**/*.py",
    "conformance/opdock_conformance/layers/**/*.py",
    "conformance/opdock_conformance/strategies/**/*.py",
    "framework/opdock/**/*.py",
)
_LIBRARIES = ("numpy", "hypothesis", "covertable")
"""A seed gives other cases with other versions of these."""
_NO_FAULT = ("killed from outside", "did not start", "MemoryError", "CompileError", "ToolError")
"""Words in a failure that comes from the host or from this tool."""


@dataclass(frozen=True)
class Answer:
    failure: str | None
    hung: bool
    seconds: float


@dataclass(frozen=True)
class Suite:
    profile: str
    seed: int
    subjects: Sequence[Subject]

    def key(self, target: Target) -> str:
        """It changes with anything but the kernels that could change a subject's result."""
        paths = [path for pattern in _CODE for path in toolchain.ROOT.glob(pattern)]
        code = [path.read_bytes() for path in sorted([*paths, *target.host_code.rglob("*.py")])]
        digest = toolchain.digest(code, [*map(version, _LIBRARIES)], target.setting)
        return f"{self.profile}-{self.seed}-{digest}"

    @contextmanager
    def examining(
        self, target: Target, opener: Opener, patience: float = 1
    ) -> Iterator[Callable[[Subject], Answer]]:
        """Open a build in a process of its own, and give the function that runs a subject on it."""

        def examine(subject: Subject) -> Answer:
            began = time.monotonic()
            # An examiner that has met a few crashes would run no more, so each subject has its own.
            failure = (
                Examiner(device, self.profile, self.seed, shrink=False).examine(subject).failure
            )
            seconds = time.monotonic() - began
            if not failure:
                return Answer(None, False, seconds)
            if any(words in failure.message for words in _NO_FAULT):
                raise toolchain.InconclusiveError(f"{subject} could not be run: {failure.message}")
            return Answer(failure.message, failure.hung, seconds)

        with target.environment():
            try:
                device = Isolated(opener, target.timeout * patience)
            except ViolationError as error:  # No mutated code runs before the first case.
                raise toolchain.ToolError(f"{target.name} does not open: {error}") from None
            with device:
                yield examine


def select(patterns: Sequence[str]) -> list[Subject]:
    """The subjects that match one of these globs, or all if there are none."""
    for pattern in patterns:
        if not any(fnmatchcase(str(subject), pattern) for subject in SUBJECTS):
            raise toolchain.ToolError(f"no subject matches {pattern!r}")
    return [x for x in SUBJECTS if any(fnmatchcase(str(x), each) for each in patterns or ["*"])]
