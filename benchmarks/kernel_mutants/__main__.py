"""Lets `python benchmarks/kernel_mutants` run the package, which a device's process imports too."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from kernel_mutants.command import main

    sys.exit(main())
