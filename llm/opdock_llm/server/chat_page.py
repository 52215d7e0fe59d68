"""Serves the chat page: the files in `static/`, which are the same for every server."""

from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
"""Not from `mimetypes`, which on Windows may call a script plain text, so that it never runs."""

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # No script may turn a string into HTML.
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class ChatPage:
    """ASGI middleware that answers a GET of the page's files, and passes on all else.

    The files hold no secret, so it goes outside whatever checks keys or answers 503 while loading.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._files = app, dict[str, tuple[bytes, str]]()
        for file in (files(__package__) / "static").iterdir():
            if kind := _MEDIA_TYPES.get(PurePath(file.name).suffix):
                self._files[f"/static/{file.name}"] = file.read_bytes(), kind
        self._files["/"] = self._files["/index.html"] = self._files.pop("/static/index.html")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") in ("GET", "HEAD") and scope["path"] in self._files:
            content, kind = self._files[scope["path"]]
            await Response(content, headers=_HEADERS, media_type=kind)(scope, receive, send)
        else:
            await self._app(scope, receive, send)
