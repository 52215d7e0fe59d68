"""The file of known failures, each with its reason."""

import json
import math
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from opdock import InputError
from opdock_conformance import catalog
from opdock_conformance.versions import check_version

VERSION = 2
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Waiver:
    subject: str
    reason: str
    device: str = "*"
    overflow_above: float | None = None
    """If given, it covers only overflows, in a call with a larger operand than this."""

    def concerns(self, device: str) -> bool:
        """A backend's name stands for each of its devices."""
        names = device, device.partition(":")[0]
        return any(fnmatchcase(name, self.device) for name in names)

    def covers(self, subject: str) -> bool:
        return fnmatchcase(subject, self.subject)


def waiver_for(
    waivers: Sequence[Waiver], device: str, subject: str, overflow: float | None = None
) -> Waiver | None:
    """The one for a whole subject or, given the largest operand of an `overflow`, for that."""

    def applies(limit: float | None) -> bool:
        return limit is None if overflow is None else limit is not None and overflow > limit

    named = (each for each in waivers if each.concerns(device) and each.covers(subject))
    return next((each for each in named if applies(each.overflow_above)), None)


def load_waivers(path: Path) -> tuple[Waiver, ...]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it is over 1 MiB")
        document = tomllib.loads(data.decode(json.detect_encoding(data)))
        check_version(document.pop("version", None), VERSION)
        entries = document.pop("waiver", [])
        if document or not isinstance(entries, list):
            raise ValueError("after its version it may hold only [[waiver]] tables")
        return tuple(_waiver(number, entry) for number, entry in enumerate(entries, 1))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8, UTF-16 or UTF-32 text") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot use the waivers in {path}: {error}") from None


def _waiver(number: int, entry: Any) -> Waiver:
    optional = {"device", "overflow_above"}
    if not isinstance(entry, dict) or entry.keys() - optional != {"subject", "reason"}:
        raise ValueError(
            f"waiver {number} takes a subject, a reason and perhaps a device and overflow_above"
        )
    limit = entry.pop("overflow_above", None)
    if limit is not None and (type(limit) not in (int, float) or not 0 < limit < math.inf):
        raise ValueError(f"the overflow_above of waiver {number} must be a number above 0")
    for key, value in entry.items():
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"the {key} of waiver {number} must be text, and not empty")
    waiver = Waiver(**{key: value.strip() for key, value in entry.items()}, overflow_above=limit)
    if not any(waiver.covers(str(subject)) for subject in catalog.subjects()):
        raise ValueError(
            f"no subject matches {waiver.subject!r} of waiver {number}; "
            "they are named as a failure shows them, such as 'ops/matmul q8_0'"
        )
    return waiver
