"""Lets `python benchmarks/gpu_check` run the package, which its own processes import too."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from gpu_check.command import main

    sys.exit(main())
