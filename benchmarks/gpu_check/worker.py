"""The process of one stage. It appends each row to a file as soon as it has it."""

import faulthandler
import json
import pickle
import pkgutil
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.platform != "win32":  # So that a stage which is stopped says where it was.
        faulthandler.register(signal.SIGTERM, chain=True)
    function, rows = sys.argv[1:]
    stage, settings = pkgutil.resolve_name(function), pickle.load(sys.stdin.buffer)
    with Path(rows).open("a", buffering=1, encoding="utf-8") as file:
        for row in stage(settings):
            print(json.dumps(row), file=file)
