"""Check and time one GPU in under ten minutes, with no network, and report as it goes.

It exits with 1 if a stage fails, runs out of time, or meets a fast path that steps down.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from opdock import OpdockError, installed

from .processes import StageProcess
from .report import Report
from .settings import Settings
from .stages import STAGES, Phase, phases

_POLL_SECONDS = 0.25


def main() -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser("gpu_check", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("device", nargs="?", help="by default, the best GPU")
    add("--report", type=Path, default=Path("gpu_check.md"), help="the JSON goes beside it")
    add("--stage", action="append", choices=STAGES, help="only this; may repeat")
    add("--small", action="store_true", help="tiny sizes, for a software device")
    add("--seconds", type=float, default=540, help="the limit for all stages")
    options = parser.parse_args()
    if not options.seconds > 0:
        parser.error(f"--seconds must be above 0, not {options.seconds}")
    if options.report.suffix == ".json" or options.report.is_dir():
        parser.error(f"--report names a Markdown file, not {options.report}")
    chosen = list(phases(options.stage or STAGES))
    try:
        info = installed().resolve(options.device)
        if not options.device and info.kind not in ("gpu", "integrated"):
            parser.error("there is no GPU; `opdock devices` says why. Name a device to check it.")
        names = [stage.name for phase in chosen for stage in phase.stages]
        report = Report(options.report, info, names, bool(options.stage or options.small))
        report.save()
    except (OpdockError, OSError) as error:
        parser.error(str(error))

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        settings = Settings(info.name, options.small, Path(folder), options.report.resolve())
        run(chosen, settings, report, began + options.seconds)
    print(f"{report.headline}; see {options.report}")
    return int(report.status != "passed")


def run(chosen: Sequence[Phase], settings: Settings, report: Report, deadline: float) -> None:
    """Each phase gets its share of the time that is left, so what one spares goes to the rest."""
    for at, phase in enumerate(chosen):
        now, shares = time.monotonic(), sum(each.share for each in chosen[at:])
        end = now + (deadline - now) * phase.share / shares
        processes = {stage.name: StageProcess(stage, settings) for stage in phase.stages}
        report.results |= {name: process.result for name, process in processes.items()}
        try:
            while sum(process.poll() for process in processes.values()):
                if time.monotonic() >= end:
                    for process in processes.values():
                        process.stop("timed out")
                report.save()
                time.sleep(_POLL_SECONDS)
        finally:
            for process in processes.values():
                process.stop("interrupted")
            report.save()
        for name, process in processes.items():
            result = process.result
            print(f"{name}: {result.status}, {result.seconds:.0f} s", file=sys.stderr)
