"""The commands `conform`, `replay` and `new-backend`. Each imports the suite once it is called."""

import itertools
import random
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opdock import InputError, OpdockError, installed
from opdock_conformance import destinations, interrupts, streams
from opdock_conformance.options import CASES_FOLDER, DEFAULT_TIMEOUT, Language, Layer, Profile

FAILED, BAD_INPUT = 1, 2
SIGNALLED = 128
"""The exit status after a signal is this plus its number, as in a shell."""

Timeout = Annotated[
    int, Option(min=1, max=10**6, help="Seconds after which a case counts as a hang.")
]


def conform(
    context: typer.Context,
    devices: Annotated[
        list[str] | None, Argument(help="By default, the best GPU or else the CPU.")
    ] = None,
    profile: Annotated[Profile, Option(help="How many cases to draw.")] = Profile.STANDARD,
    op: Annotated[list[str] | None, Option(help="Check only this op. May repeat.")] = None,
    layer: Annotated[list[Layer] | None, Option(help="Run only this layer. May repeat.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Repeat an earlier run's cases.")] = None,
    json: Annotated[Path | None, Option(help="Write a JSON report here.")] = None,
    junit: Annotated[Path | None, Option(help="Write a JUnit report here.")] = None,
    html: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    waivers: Annotated[Path | None, Option(help="A TOML file of known failures.")] = None,
    cases: Annotated[Path, Option(help="The folder for failing cases.")] = CASES_FOLDER,
    timeout: Timeout = DEFAULT_TIMEOUT,
    jobs: Annotated[
        int | None,
        Option(
            "--jobs",
            "-j",
            min=1,
            max=1024,
            help="Processes that share the cases. By default one for each core, or one for a GPU.",
        ),
    ] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Run only the I-th of N parts. It needs --seed.")
    ] = None,
    fail_fast: Annotated[
        bool, Option("--fail-fast", "-x", help="Stop each device at its first failure.")
    ] = False,
    self_test: Annotated[
        bool, Option("--self-test", help="Check the suite itself, on faulty backends.")
    ] = False,
    model: Annotated[
        str | None, Option(help="In place of the suite, check this model's steps on its weights.")
    ] = None,
    model_flags: Annotated[
        str | None, Option(help='The flags that load the model, as "--quant q8_0 -c 8192".')
    ] = None,
) -> None:
    """Check that devices compute what the reference does."""
    if model is not None or model_flags is not None:
        from opdock_conformance.real_models.command import conform_model

        conform_model(context)
        return
    part = _part(shard, seed)
    seed = random.randrange(10**6) if seed is None else seed
    if self_test:
        if any((devices, op, layer, json, junit, html, waivers, fail_fast, jobs, shard)):
            raise InputError("--self-test takes only --profile and --seed")
        from opdock_conformance.selftest import self_test as run_self_test

        with _keeping_results(), interrupts.allowed():
            raise typer.Exit(0 if run_self_test(profile.value, seed) else FAILED)

    from opdock_conformance import catalog

    chosen = {catalog.op_named(name).name for name in op or ()}
    listed = [name.strip() for each in devices or () for name in each.split(",")]
    names = list(dict.fromkeys(listed)) or [installed().resolve().name]
    infos = {name: installed().resolve(name) for name in names}

    from opdock_conformance import checker
    from opdock_conformance.reports import files, terminal
    from opdock_conformance.reports.document import document
    from opdock_conformance.results import Report, Settings
    from opdock_conformance.waivers import load_waivers

    for problem in catalog.problems():
        print(f"opdock: warning: {problem}", file=sys.stderr)
    subjects = [
        x
        for x in catalog.subjects()
        if (not op or x.op in chosen) and (not layer or x.layer in layer)
    ]
    if not subjects:
        raise InputError(
            "those layers do not check those ops one by one; leave out --op or --layer"
        )
    if not (subjects := subjects[part]):
        raise InputError(f"there are too few subjects for shard {shard} to have any")
    forms = (json, files.as_json), (junit, files.as_junit), (html, files.as_html)
    _check_destinations([path for path, _ in forms if path], cases, waivers)
    outputs = {path: render for path, render in forms if path}
    known = load_waivers(waivers) if waivers else ()
    settings = Settings(profile.value, seed, timeout, known, cases, fail_fast, jobs, shard)
    reports: list[Report] = []

    def check(name: str) -> None:
        # A failure is also recorded as soon as it is seen, in case this process is killed.
        record = partial(checker.record, name, listed=infos[name])
        with terminal.progress(name, subjects, profile.value) as progress:
            reports.append(report := checker.run(name, subjects, settings, progress, record))
        terminal.show(report, record(report))
        if report.interrupted:
            raise KeyboardInterrupt

    def failed() -> bool:
        return any(report.status == "failed" for report in reports)

    with _keeping_results(failed):
        try:
            for name in names:
                if reports:  # The next device may take the whole machine down.
                    regular = {x: outputs[x] for x in outputs if not destinations.is_stream(x)}
                    files.write_all(regular, document(reports))
                check(name)
        finally:
            written = not reports or files.write_all(outputs, document(reports))
        if failed() or not written:
            raise typer.Exit(FAILED if failed() else BAD_INPUT)


def _part(shard: str | None, seed: int | None) -> slice:
    """The subjects of a shard. They are dealt out in turn, since neighbours take about as long."""
    if shard is None:
        return slice(None)
    numbers = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", shard)
    if not numbers or not 1 <= int(numbers[1]) <= int(numbers[2]):
        raise InputError(f"--shard takes I/N, with I from 1 to N, such as 2/4; not {shard!r}")
    if seed is None:
        raise InputError("--shard needs --seed, since only shards of one seed make a whole run")
    return slice(int(numbers[1]) - 1, None, int(numbers[2]))


def _check_destinations(reports: Sequence[Path], cases: Path, waivers: Path | None) -> None:
    """Check the paths before a run, so that a typo neither wastes it nor replaces another file."""
    places = [destinations.resolved(path) for path in reports]
    if any(a.is_relative_to(b) for a, b in itertools.permutations(places, 2)):
        raise InputError("each report needs a file of its own")
    for path, place in zip(reports, places, strict=True):
        destinations.check_file(path)
        if destinations.resolved(cases).is_relative_to(place):
            raise InputError(f"cannot write {path}: the folder for failing cases is there")
        if waivers and destinations.resolved(waivers) == place:
            raise InputError(f"cannot write {path}: it is the file of waivers")
    if cases != CASES_FOLDER:  # Run from a read-only folder, it saves cases in a temporary one.
        destinations.check_folder(cases)


@contextmanager
def _keeping_results(failed: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """A block in which no signal or closed stream loses a result. A failure sets the status."""
    streams.guard()
    deferral = interrupts.Deferral()
    try:
        with interrupts.deferred() as deferral:
            yield
    except KeyboardInterrupt:
        number = deferral.received or signal.SIGINT
        raise typer.Exit(FAILED if failed() else SIGNALLED + number) from None
    except (OpdockError, OSError) as error:
        if not failed():
            raise
        print(f"opdock: {error}", file=sys.stderr)
        raise typer.Exit(FAILED) from None


def replay(
    case: Annotated[Path, Argument(help="A file that `opdock conform` saved.")],
    device: Annotated[str | None, Option(help="By default, the one that failed it.")] = None,
    isolation: Annotated[
        bool, Option(help="Without it the device opens in this process, for a debugger.")
    ] = True,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run one saved failing case."""
    from opdock_conformance.cases import RAN, ViolationError
    from opdock_conformance.interpreter import Interpreter
    from opdock_conformance.isolation import Isolated, open_unvetted
    from opdock_conformance.saved import load

    saved = load(case)
    name = saved.device if device is None else device
    with ExitStack() as stack:  # The answer is printed before the device closes, which may crash.
        if isolation:
            stack.enter_context(_keeping_results())
        else:  # Python's signal handlers could not run during a kernel that hangs in this process.
            streams.guard()
        print(f"{saved.subject} on {name}: {saved.case}")
        if isolation:
            try:
                with interrupts.allowed():
                    answer = stack.enter_context(Isolated(name, timeout)).attempt(saved.case)
            except ViolationError as violation:
                answer = violation
        else:
            opened = open_unvetted(name)
            answer = saved.case.attempt(
                opened if saved.case.closes else stack.enter_context(opened)
            )
        if not isinstance(answer, ViolationError):
            if answer.route not in RAN:
                raise InputError(f"{name} did not run the case: it is {answer.route}")
            print(f"passed ({answer.route}; the worst error is {answer.worst:.2f} of its bound)")
            return
        # Check the case against the ops' definitions. If that cannot be done, the failure stands.
        with (
            suppress(KeyboardInterrupt, OSError, ViolationError),
            interrupts.allowed(),
            Isolated(Interpreter, timeout) as definitions,
        ):
            if isinstance(fault := definitions.attempt(saved.case), ViolationError):
                cause = str(fault).partition("\n")[0]
                raise InputError(f"{case} is damaged, since the definitions fail it too: {cause}")
        print(f"FAILED: {answer}")
        raise typer.Exit(FAILED)


def new_backend(
    name: Annotated[str, Argument(help="The device's name, and the folder's.")],
    language: Annotated[
        Language, Option(case_sensitive=False, help="That of its device and kernels.")
    ] = Language.PYTHON,
) -> None:
    """Write an installable plugin to ./NAME, with the primitives in NumPy or in C."""
    from opdock_conformance.scaffold import write_plugin

    with _keeping_results():
        for path in write_plugin(name, Path(name), language):
            print(f"wrote {path}")
        install = "pip install" + " -e" * (language is Language.PYTHON)
        print(f"Next: {install} ./{name} && opdock conform {name} --profile quick")
