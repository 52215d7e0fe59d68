"""A target's builds: the original, one with probes, one for gcov, and one for each mutant."""

import functools
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from . import mutants, toolchain
from .mutants import Mutant
from .targets import Opener, Target, assembly, open_probed

# Early inlining would give each call its own copy of a helper's branches.
_COVERAGE_FLAGS = ("--coverage", "-fno-early-inlining")


class Builds:
    """They are kept under `cache`, in a folder that is named after all that they depend on."""

    def __init__(self, target: Target, cache: Path) -> None:
        self.target = target
        self.mutants = mutants.find(target.name, target.sources)
        self._probed = mutants.with_probes(target.sources, self.mutants)
        version = toolchain.run(target.command[0], "--version")
        key = toolchain.digest(self._probed, target.support, target.command, version)
        self.folder = cache.resolve() / f"{target.name}-{key}"
        self.hits = self.folder / "hits"
        """A byte for each of `mutants`, which the build with probes sets."""
        self._original = target.copy(target.sources, self.folder / "original")

    @functools.cached_property
    def units(self) -> dict[Mutant, list[str]]:
        """The units that each mutant can change.

        A mutant is left out if its code is in none, or the compiler proves it to change no value.
        """
        folder = self.target.copy(self._probed, self.folder / "probed")
        found: dict[Mutant, list[str]] = {}
        for unit in self.target.units:
            code = assembly(self.target.command, folder, unit).read_text("utf-8")
            for number in set(re.findall(r"# probe (\d+)", code)):
                found.setdefault(self.mutants[int(number)], []).append(unit)
        return found

    def original(self) -> Opener:
        return self.target.opener(self._original, (), self._original)

    def probed(self) -> Opener:
        folder = self.target.copy(self._probed, self.folder / "probed")
        toolchain.write({"hits.c": "unsigned char *probe_hits;\n"}, self.folder)
        library = toolchain.make(self.folder / "hits.so", "gcc", "-shared", "-fPIC", "hits.c")
        self.hits.write_bytes(bytes(len(self.mutants)))
        return partial(open_probed, self.target.opener(folder, (), folder), library, self.hits)

    def counting(self) -> tuple[Opener, Path]:
        """A new build for gcov, and the folder that gets its counts."""
        shutil.rmtree(folder := self.folder / "coverage", ignore_errors=True)
        self.target.copy(self.target.sources, folder)
        for unit in self.target.units:
            # gcov names its files after the output, so this one cannot be renamed into place.
            flags = *_COVERAGE_FLAGS, *self.target.coverage_flags
            toolchain.run(*self.target.command, *flags, "-S", unit, cwd=folder)
        return self.target.opener(folder, (), folder, "--coverage"), folder

    @contextmanager
    def mutated(self, mutant: Mutant) -> Iterator[Opener | None]:
        """A mutant's build, or None if its code equals the original's. It may not compile."""
        target, units = self.target, self.units.get(mutant, [])
        with TemporaryDirectory(dir=self.folder) as name:
            folder = target.copy(mutant.apply(target.sources), Path(name))
            same = all(self._code(folder, x) == self._code(self._original, x) for x in units)
            yield None if same else target.opener(folder, units, self._original)

    def _code(self, folder: Path, unit: str) -> bytes:
        """A unit's object code. Its assembly would differ in the numbers of its labels."""
        code = assembly(self.target.command, folder, unit)
        return toolchain.make(code.with_suffix(".o"), "gcc", "-c", code).read_bytes()
