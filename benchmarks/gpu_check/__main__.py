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
from stages import STAGES, Check, StageError


def main() -> int:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("device", nargs="?", help="by default, the best GPU")
    parser.add_argument("--report", type=Path, default=Path("gpu_check.md"))
    parser.add_argument("--stage", action="append", choices=STAGES, help="only this; may repeat")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for a software device")
    parser.add_argument("--seconds", type=float, default=580, help="the limit for all stages")
    parser.add_argument("--torch-device", help="by default, PyTorch's GPU, or else its CPU")
    options = parser.parse_args()
    try:
        info = installed().resolve(options.device)
        if not options.device and info.kind not in ("gpu", "integrated"):
            parser.error("there is no GPU; `opdock devices` says why. Name a device to check it.")
        options.report.write_text("", "utf-8")
    except (OpdockError, OSError) as error:
        parser.error(str(error))

    sections: list[str] = []
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        check = Check(info.name, Path(folder), options.small, options.seconds, options.torch_device)
        for name in (each for each in STAGES if each in (options.stage or STAGES)):
            print(f"{info.name}: {name}", file=sys.stderr)
            began, lines, verdict = check.elapsed, [], "passed"
            try:
                for line in STAGES[name](check):
                    lines.append(line)
            except StageError as error:
                verdict = "FAILED"
                failed.append(name)
                lines += "", "```text", str(error).strip(), "```"
            sections += f"## {name}: {verdict} in {check.elapsed - began:.0f} s", "", *lines, ""

    outcome = f"FAILED ({', '.join(failed)})" if failed else "passed"
    outcome += " (a partial run)" * bool(options.stage or options.small)
    head = [
        f"# gpu_check of {info.name}: {outcome}",
        "",
        f"- {info.description} ({info.driver}), {info.kind}, {format_bytes(info.total_memory)}",
        f"- opdock {version('opdock')}, {installed().source(info)}",
        f"- {platform.platform()}, Python {platform.python_version()}",
        f"- {datetime.date.today()}, {check.elapsed:.0f} s",
        "",
    ]
    options.report.write_text("\n".join(head + sections), "utf-8")
    print(f"{info.name} {outcome}; see {options.report}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
