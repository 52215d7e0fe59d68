"""JSON for the wire. It is ASCII, which can carry even a lone surrogate."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

_JSON = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def encoded(value: Any) -> bytes:
    return _JSON.encode(value).encode()


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encoded(value), status, headers, media_type="application/json")
