"""Cases as JSON files. A file holds data alone, so one from a stranger is safe to replay."""

import base64
import dataclasses
import hashlib
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opdock import DType, InputError, dtypes, ops
from opdock.backend import Bytes
from opdock_conformance import catalog, destinations
from opdock_conformance.cases import Case, Part
from opdock_conformance.layers.claims import unknown_op
from opdock_conformance.operands import Operand
from opdock_conformance.versions import check_version

FORMAT, VERSION = "opdock-case", 2
MAX_BYTES = 1 << 30
"""The limit on the size of a file, and on its decompressed arrays together."""


@dataclasses.dataclass(frozen=True)
class Saved:
    device: str
    subject: str
    message: str
    case: Case


def save(saved: Saved, folder: Path) -> Path:
    """Write a case to a file that is named by its content, so that it replaces no other case."""
    case = json.dumps(_Encoder().encode(saved.case))
    head = {"format": FORMAT, "version": VERSION, **vars(saved), "case": json.loads(case)}
    stem = re.sub(r"\W+", "-", f"{saved.device} {saved.subject}")
    path = folder / f"{stem}-{hashlib.sha256(case.encode()).hexdigest()[:8]}.json"
    destinations.write(path, f"{json.dumps(head, indent=1)}\n".encode())
    return path


def load(path: Path) -> Saved:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is over 1 GiB")
        data = path.read_bytes()
        document = json.loads(data.decode(json.detect_encoding(data)))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it has no "format": "{FORMAT}"')
        check_version(document["version"], VERSION)
        case = _Decoder().decode(document["case"])
        if not isinstance(case, Case):
            raise ValueError("it holds no case")
        str(case)  # This reads every operand.
        device, subject, message = (str(document[x]) for x in ("device", "subject", "message"))
        return Saved(device, subject, message, case)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8, UTF-16 or UTF-32 text") from None
    except KeyError as error:
        raise InputError(f"cannot use the case in {path}: {error} is missing or unknown") from None
    except (ValueError, TypeError, AttributeError, IndexError, RecursionError, zlib.error) as error:
        raise InputError(f"cannot use the case in {path}: {error}") from None


class _Encoder:
    """Turns a case into JSON. A repeated operand or array becomes a reference to the first."""

    def __init__(self) -> None:
        self._operands: dict[Operand, int] = {}
        self._arrays: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        match value:
            case Operand() if value in self._operands:
                return {"$": "again", "operand": self._operands[value]}
            case Part():
                if isinstance(value, Operand):
                    self._operands[value] = len(self._operands)
                fields = {name: self.encode(field) for name, field in vars(value).items()}
                return {"$": type(value).__name__, **fields}
            case DType() | ops.Op():
                return {"$": "type" if isinstance(value, DType) else "op", "name": value.name}
            case np.ndarray() if id(value) in self._arrays:
                return {"$": "again", "bytes": self._arrays[id(value)]}
            case np.ndarray():
                self._arrays[id(value)] = len(self._arrays)
                return {
                    "$": "bytes",
                    "zlib": base64.b64encode(zlib.compress(value.tobytes())).decode(),
                }
            case Mapping():
                return {"$": "map", "items": [[key, self.encode(x)] for key, x in value.items()]}
            case tuple():
                return list(map(self.encode, value))
        return value


class _Decoder:
    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._arrays: list[Bytes] = []
        self._room = MAX_BYTES

    def decode(self, value: Any) -> Any:
        match value:
            case {"$": "again", "operand": index}:
                return self._operands[index]
            case {"$": "again", "bytes": index}:
                return self._arrays[index]
            case {"$": "type", "name": name}:
                return dtypes.named(name)
            case {"$": "op", "name": name}:
                return unknown_op if name == unknown_op.name else catalog.op_named(name)
            case {"$": "bytes", "zlib": text}:
                inflater = zlib.decompressobj()
                data = inflater.decompress(base64.b64decode(text), self._room + 1)
                self._room -= len(data)
                if self._room < 0 or not inflater.eof:
                    raise ValueError("its arrays are cut short, or are over 1 GiB")
                self._arrays.append(np.frombuffer(bytearray(data), np.uint8))
                return self._arrays[-1]
            case {"$": "map", "items": items}:
                return {key: self.decode(x) for key, x in items}
            case {"$": kind, **fields}:
                part = Part.known[kind](**{str(name): self.decode(x) for name, x in fields.items()})
                self._operands += [part] if isinstance(part, Operand) else []
                return part
            case list():
                return tuple(map(self.decode, value))
        return value
