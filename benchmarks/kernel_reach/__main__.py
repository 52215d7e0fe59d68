"""Lets `python benchmarks/kernel_reach` run the package, which its own processes import too."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from kernel_reach.command import main

    sys.exit(main())
