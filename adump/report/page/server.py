"""`adump view`: the page, served on loopback to whoever has its address."""

import contextlib
import hmac
import os
import re
import secrets
import socket
from collections.abc import Iterator
from typing import Any

from werkzeug import Request, Response
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from adump.analysis.results import DiffResult
from adump.model.errors import AdumpError
from adump.report.page import packing
from adump.report.page.document import document
from adump.report.page.queries import Queries, Study
from adump.report.page.runs import opened

_LOOPBACK = "127.0.0.1"
# Another site can point its own name at loopback, but its requests then carry that name. The port
# is free, because an SSH tunnel may use another.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",  # the address holds the token
    "X-Content-Type-Options": "nosniff",
}


class _QuietHandler(WSGIRequestHandler):
    def log(self, *arguments: Any) -> None:
        """A log of the requests would bury the address, and repeat its token."""


@contextlib.contextmanager
def listening(port: int) -> Iterator[socket.socket]:
    """Take the port before the diff runs, so that a busy one is reported at once."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise AdumpError(f"cannot serve on port {port}: {why}; choose another --port") from error
    with listener:
        yield listener


@contextlib.contextmanager
def serving(
    result: DiffResult, listener: socket.socket, study: Study
) -> Iterator[tuple[BaseWSGIServer, str]]:
    """A server that is ready for `serve_forever`, and the page's address."""
    token = secrets.token_urlsafe(24)
    with opened(result) as runs:
        page, queries = document(runs, served=True), Queries(runs, study)

        @Request.application
        def application(request: Request) -> Response:
            response = _respond(request, token, page, queries)
            response.headers.update(_HEADERS)
            return response

        port = listener.getsockname()[1]
        server = make_server(
            _LOOPBACK, port, application, True, request_handler=_QuietHandler, fd=listener.fileno()
        )
        with server:
            yield server, f"http://{_LOOPBACK}:{port}/?token={token}"


def _respond(request: Request, token: str, page: str, queries: Queries) -> Response:
    if not _OWN_HOST.fullmatch(request.headers.get("Host", "")):
        return Response("This server answers only as 127.0.0.1 or localhost.\n", 403)
    if not hmac.compare_digest(request.args.get("token", "").encode(), token.encode()):
        return Response("Open the whole address that `adump view` printed, with its token.\n", 403)
    if request.method not in ("GET", "HEAD"):
        return Response("This server only reads.\n", 405, {"Allow": "GET, HEAD"})
    if request.path == "/":
        return Response(page, mimetype="text/html")
    if (query := queries.by_name.get(request.path[1:])) is None:
        return Response("There is no such page.\n", 404)
    try:
        return Response(packing.as_json(query(request.args)), mimetype="application/json")
    except (AdumpError, OSError) as error:
        return Response(packing.shown(str(error)), 400)
    except Exception as error:  # the page says it, and the server goes on
        return Response(packing.shown(f"internal error, {error!r}"), 500)
