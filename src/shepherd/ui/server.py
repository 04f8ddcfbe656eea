"""HTTP on loopback, for one person.

The token is the first part of every path. A cookie would also go to every other port of this host,
and one of those may be a server that an agent wrote.
"""

import inspect
import json
import re
import secrets
import socketserver
import sys
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.ui.api import ROUTES, Api

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")  # Any port, so that an SSH tunnel may have its own.
_MAX_BODY = 1 << 20
_UTF8 = "; charset=utf-8"


def _files(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, Traversable]]:
    for one in folder.iterdir():
        yield from _files(one, f"{prefix}{one.name}/") if one.is_dir() else [(prefix + one.name, one)]


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, api: Api, port: int = 0) -> None:
        self.api, self.token = api, secrets.token_urlsafe(24)
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise ShepherdError(f"Cannot listen on port {port}: {error}.", "Choose another, or leave --port out.") from None
        self.pages = dict(_files(files("shepherd.ui") / "static"))
        self.url = f"http://127.0.0.1:{self.server_address[1]}/{self.token}/"

    def server_close(self) -> None:
        super().server_close()
        self.api.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def log_message(self, *_: Any) -> None:
        """A request's path holds the token."""

    def _admitted(self) -> str | None:
        """The path after the token. Otherwise the request has been refused."""
        host, origin = self.headers.get("Host", ""), self.headers.get("Origin")
        token, slash, rest = self.path.partition("?")[0][1:].partition("/")
        if not _LOOPBACK.fullmatch(host) or origin not in (None, f"http://{host}"):
            self._fail(403, "This request came from another site.", "Open the address that `shepherd ui` printed.")
        elif not (slash and secrets.compare_digest(token.encode(), self.server.token.encode())):
            self._fail(403, "The token is missing or wrong.", "Open the whole address that `shepherd ui` printed.")
        else:
            return rest
        return None

    def do_GET(self) -> None:
        if (name := self._admitted()) is None:
            return
        if name.startswith("image/"):
            try:
                return self._send(200, *self.server.api.image(name.removeprefix("image/")))
            except ShepherdError as error:
                return self._fail(404, error.cause, error.hint)
        if (found := self.server.pages.get(name or "index.html")) is None:
            return self._fail(404, "There is no such page.")
        self._send(200, _TYPES.get(name.rpartition(".")[2] or "html", "text/plain") + _UTF8, found.read_bytes())

    def do_POST(self) -> None:
        if (name := self._admitted()) is None:
            return
        if name not in ROUTES:
            return self._fail(404, "There is no such route.")
        method = getattr(self.server.api, name)
        try:
            length = int(self.headers.get("Content-Length", ""))
            if self.headers.get_content_type() != "application/json" or not 0 <= length <= _MAX_BODY:
                raise ValueError("it must be JSON, of at most 1 MiB")
            arguments = _checked(method, json.loads(self.rfile.read(length)))
        except (ValueError, TypeError, RecursionError) as error:
            return self._fail(400, f"The request is not valid: {error}.", "Reload the page.")
        try:
            answer = method(**arguments)
        except ShepherdError as error:
            return self._fail(409, error.cause, error.hint)
        except Exception as error:
            self._fail(500, f"{type(error).__name__}: {error}", "The terminal of `shepherd ui` has more.")
            raise
        self._send(200, "application/json" + _UTF8, json.dumps(answer, allow_nan=False).encode())

    def _fail(self, code: int, cause: str, hint: str = "") -> None:
        self._send(code, "application/json" + _UTF8, json.dumps({"cause": cause, "hint": hint}).encode())

    def _send(self, code: int, kind: str, body: bytes) -> None:
        self.send_response(code)
        for name, value in (_HEADERS | {"Content-Type": kind, "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


def _checked(method: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Every parameter of a route is a `str`, an `int`, a `bool` or a `Sequence[str]`."""
    signature = inspect.signature(method, eval_str=True)
    for name, value in signature.bind(**given).arguments.items():
        kind = signature.parameters[name].annotation
        if kind == Sequence[str]:
            if type(value) is not list or any(type(one) is not str for one in value):
                raise TypeError(f"`{name}` must be a list of strings")
        elif type(value) is not kind:
            raise TypeError(f"`{name}` must be of type {kind.__name__}")
    return given
