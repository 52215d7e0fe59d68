"""Every failure, in the shape of OpenAI's errors."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from opdock import InputError, OpdockError
from opdock_llm.model.viewer import TooLongError
from opdock_llm.server.encoding import json_response
from opdock_llm.server.wire import FieldError

log = logging.getLogger("opdock.server")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.param, self.code = status, param, code
        self.headers = headers or _HEADERS.get(status)

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def explained(error: BaseException) -> ApiError:
    """What to tell the client. A fault of the server's own also goes to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TooLongError):
        return ApiError(400, str(error), param="messages", code="context_length_exceeded")
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    if isinstance(error, RecursionError):
        return ApiError(400, "the request is nested too deeply")
    if isinstance(error, RequestValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        if error.status_code == 400:  # FastAPI's wrapping of whatever reading the body raised.
            return ApiError(400, f"the body is not JSON that can be read: {error.__cause__}")
        return ApiError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, OpdockError):
        log.error("a request failed: %s", error)
        return ApiError(500, str(error))
    log.error("a request failed", exc_info=error)
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has more")


def _invalid(error: RequestValidationError) -> ApiError:
    problem = max(error.errors(), key=lambda each: len(each["loc"]))  # A union's closest miss.
    if problem["type"] == "json_invalid":
        cause = f"{problem['ctx']['error'].removesuffix(' at')} at character {problem['loc'][-1]}"
        return ApiError(400, f"the body is not JSON: {cause}")
    param = _path(error.body, problem["loc"][1:], missing=problem["type"] == "missing")
    if isinstance(refusal := problem.get("ctx", {}).get("error"), FieldError):
        param = f"{param}.{refusal.field}".removeprefix(".")
        return ApiError(400, f"{param} {refusal.reason}", param=param)
    message = problem["msg"].removeprefix("Value error, ").replace(" after validation", "")
    if not param and problem["type"] == "missing":
        return ApiError(400, "the body must be a JSON object")
    return ApiError(400, f"{param or 'the body'}: {message}", param=param or None)


def _path(value: Any, location: tuple[str | int, ...], *, missing: bool) -> str:
    """A field's path, as `messages[0].role`. Pydantic's has the names of union members in it."""
    path = ""
    for at, step in enumerate(location, 1):
        if isinstance(value, list) and isinstance(step, int) and step < len(value):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (missing and at == len(location))):
            path, value = f"{path}.{step!s:.80}", value.get(step)
    return path.removeprefix(".")
