"""Reads a device's numerics from the text that reports show for them."""

import re
from typing import Any

from opdock import InputError
from opdock.backend import Approximation, Precision

_EXAMPLE = "bf16, bf16 results, exp within 6e-08 absolute + 0.0014 relative"


def parse(text: str) -> Precision:
    """The inverse of `str(precision)`."""
    first, *parts = (part.strip() for part in text.split(","))
    kind, _, block = first.partition("/")
    fields: dict[str, Any] = {"kind": kind, "approximations": ()}
    try:
        for part in parts:
            match part.split():
                case [name, "sums"]:
                    fields["accumulator"] = name
                case [name, "scales"]:
                    fields["scale"] = name
                case [name, "results"]:
                    fields["result"] = name
                case ["saturating"]:
                    fields["saturates"] = True
                case ["with", "subnormals"]:
                    fields["flushes"] = False
                case [function, "within", *errors]:
                    fields["approximations"] += (_approximation(function, " ".join(errors)),)
                case _:
                    raise ValueError(f"{part!r} is no part of a declaration")
        return Precision(block=int(block or 0), **fields)
    except ValueError as error:
        raise InputError(f'--numerics: {error}. An example is "{_EXAMPLE}".') from None


def _approximation(function: str, errors: str) -> Approximation:
    stated = re.fullmatch(r"0|(?:(\S+) absolute)?(?: \+ )?(?:(\S+) relative)?", errors)
    if not errors or not stated:
        raise ValueError(f"{errors!r} is not an absolute or a relative error")
    absolute, relative = map(float, stated.groups("0"))
    return Approximation(function, absolute=absolute, relative=relative)
