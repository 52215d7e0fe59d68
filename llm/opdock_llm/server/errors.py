"""Every failure, in the form of the API that its route belongs to."""

import logging
import re
from collections.abc import Mapping
from typing import Any, Literal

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
_ANTHROPIC_TYPES = _TYPES | {
    408: "timeout_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_LLAMA_TYPES = _TYPES | {501: "not_supported_error", 503: "unavailable_error"}
_INVALID, _TOO_LONG = "invalid_request_error", "context_length_exceeded"
_ANTHROPIC_PATHS = re.compile(r"/v1/messages(/|$)")
_LLAMA_PATHS = re.compile(
    r"/(completions?|infill|props|slots|apply-template)(/|$)"
    r"|/(embeddings?|lora-adapters|(v1/)?rerank(ing)?)$"
)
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


class ContextError(ApiError):
    """A prompt of `size` tokens or characters that leaves no room for a reply."""

    def __init__(
        self, size: int, unit: Literal["tokens", "characters"], context: int, param: str
    ) -> None:
        cause = f"leaves no room for a reply in the context of {context:,} tokens"
        super().__init__(400, f"a prompt of {size:,} {unit} {cause}", param=param, code=_TOO_LONG)
        self.tokens, self.context = size if unit == "tokens" else None, context


def error_response(error: BaseException, path: str) -> Response:
    """The answer to a request for `path` that failed with any `error`."""
    failure, form = explained(error), openai_error
    if _ANTHROPIC_PATHS.match(path):
        form = anthropic_error
    elif _LLAMA_PATHS.match(path):
        form = llama_error
    return json_response(form(failure), failure.status, failure.headers)


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else _INVALID)
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.status >= 500 else _INVALID)
    message = str(error)
    # Clients look for Anthropic's words, and then shorten the chat.
    if isinstance(error, ContextError) and error.tokens:
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
    elif error.code == _TOO_LONG:
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def llama_error(error: ApiError) -> dict[str, Any]:
    kind = _LLAMA_TYPES.get(error.status, "server_error" if error.status >= 500 else _INVALID)
    kind = "exceed_context_size_error" if error.code == _TOO_LONG else kind
    fields = {"code": error.status, "message": str(error), "type": kind}
    if isinstance(error, ContextError) and error.tokens:
        fields |= {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
    return {"error": fields}


def explained(error: BaseException) -> ApiError:
    """What to tell the client. A fault of the server's own also goes to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TooLongError):
        return ApiError(400, str(error), param="messages", code=_TOO_LONG)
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
    # A union's closest miss is its deepest, or else one that a validator of ours raised.
    problem = max(error.errors(), key=lambda x: (len(x["loc"]), x["type"] == "value_error"))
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
        following = location[at] if at < len(location) else None
        if isinstance(value, dict) and step == value.get("type") and following in value:
            continue  # This step names a member of a union, though a field has the same name.
        if isinstance(value, list) and isinstance(step, int) and step < len(value):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (missing and at == len(location))):
            path, value = f"{path}.{step!s:.80}", value.get(step)
    return path.removeprefix(".")
