"""Check one GPU in under ten minutes, with no network, and write one report.

It exits with 1 if a stage fails, runs out of time, or meets a fast path that steps down.
"""

import argparse
import datetime
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from opdock import OpdockError, format_bytes, installed
from opdock.backend import DeviceInfo
from stages import STAGES, Check, StageError


def main() -> int:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("device", nargs="?", help="by default, the best GPU")
    parser.add_argument("--report", type=Path, default=Path("gpu_check.md"))
    parser.add_argument("--stage", action="append", choices=STAGES, help="only this; may repeat")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for a software device")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for all stages")
    parser.add_argument("--torch-device", help="by default, PyTorch's GPU, or else its CPU")
    options = parser.parse_args()
    try:
        info = installed().resolve(options.device)
        if not options.device and info.kind not in ("gpu", "integrated"):
            parser.error("there is no GPU; `opdock devices` says why. Name a device to check it.")
        options.report.write_text("", "utf-8")
    except (OpdockError, OSError) as error:
        parser.error(str(error))

    names = [each for each in STAGES if each in (options.stage or STAGES)]
    partial = " (a partial run)" * bool(options.stage or options.small)
    sections: list[str] = []
    failed = []

    def report(outcome: str) -> None:
        head = _head(info, outcome + partial, check.elapsed)
        options.report.write_text("\n".join(head + sections), "utf-8")

    with tempfile.TemporaryDirectory() as folder:
        check = Check(info.name, Path(folder), options.small, options.seconds, options.torch_device)
        for name in names:
            print(f"{info.name}: {name}", file=sys.stderr)
            report(f"UNFINISHED (in {name})")
            began, lines, verdict = check.elapsed, [], "passed"
            try:
                for line in STAGES[name](check):
                    lines.append(line)
            except (StageError, KeyboardInterrupt) as error:
                verdict = "FAILED" if isinstance(error, StageError) else "INTERRUPTED"
                failed.append(name)
                lines += "", "```text", str(error).strip(), "```"
            sections += f"## {name}: {verdict} in {check.elapsed - began:.0f} s", "", *lines, ""
            if verdict == "INTERRUPTED":
                break

    outcome = f"FAILED ({', '.join(failed)})" if failed else "passed"
    report(outcome)
    print(f"{info.name} {outcome}{partial}; see {options.report}")
    return 1 if failed else 0


def _head(info: DeviceInfo, outcome: str, seconds: float) -> list[str]:
    return [
        f"# gpu_check of {info.name}: {outcome}",
        "",
        f"- {info.description} ({info.driver}), {info.kind}, {format_bytes(info.total_memory)}",
        f"- opdock {version('opdock')}, {installed().distribution(info)}",
        f"- {platform.platform()}, Python {platform.python_version()}",
        f"- {datetime.date.today()}, {seconds:.0f} s",
        "",
    ]


if __name__ == "__main__":
    sys.exit(main())
