"""Measures work in lines of Python, which a test can assert where it must not assert a time."""

import sys
from collections.abc import Callable
from typing import Any


def lines_run(function: Callable[..., object], *arguments: object) -> int:
    """How many lines, calls and returns this thread executes for `function(*arguments)`."""
    count, before = 0, sys.gettrace()

    def trace(*_: object) -> Any:
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return count
