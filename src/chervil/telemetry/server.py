"""The port on which a process answers /metrics, /healthz and /readyz."""

from __future__ import annotations

import logging
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import TYPE_CHECKING, Any

from chervil.exceptions import ImproperlyConfigured, MissingExtra
from chervil.telemetry.meter import Meter
from chervil.telemetry.series import CONTENT_TYPE, Series
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.telemetry.probes import Health


log = logging.getLogger("chervil.metrics")

Page = Callable[[], tuple[HTTPStatus, str]]


class MetricsServer(ThreadingTCPServer):
    """Serves `/metrics` on a background thread until `close()`; with `health`, also the two probes.

    `host` defaults to 127.0.0.1. A `port` of 0 takes any free one, which `port` and `url` then give. Raises
    `ImproperlyConfigured` if it cannot listen there.
    """

    allow_reuse_address = daemon_threads = True

    def __init__(
        self,
        app: Chervil,
        port: int,
        host: str | None = None,
        *,
        health: Health | None = None,
        meter: Meter | None = None,
    ) -> None:
        self.pages: dict[str, Page] = {"/metrics": _metrics_page(app, meter)}
        if health:
            self.pages["/healthz"] = partial(_probe, health.why_not_live)
            self.pages["/readyz"] = partial(_probe, health.why_not_ready)
        host, port = host or "127.0.0.1", units.whole_number("The metrics port", port, 0, 65_535)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise ImproperlyConfigured(
                f"Metrics cannot be served on {host}, port {port}: {error.strerror}. "
                "Give each process a port of its own, on an address of this machine."
            ) from error
        self.port: int = self.server_address[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._is_closed = False
        threading.Thread(target=self._serve, name="chervil-metrics", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        # `serve_forever` would have to poll for this. A connection wakes the thread at once.
        with socket.socket(self.address_family) as knock:
            knock.settimeout(1.0)
            knock.connect_ex(self.server_address)
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # which is only a client that has gone
            log.exception("A request to the metrics port failed")

    def _serve(self) -> None:
        while not self._is_closed:
            self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 5.0

    def do_GET(self) -> None:
        pages = self.server.pages
        page = pages.get(self.path.partition("?")[0])
        status, text = page() if page else (HTTPStatus.NOT_FOUND, f"This port has {', '.join(pages)}.\n")
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""


def _probe(why_not: Callable[[], str | None]) -> tuple[HTTPStatus, str]:
    reason = why_not()
    return (HTTPStatus.SERVICE_UNAVAILABLE, f"{reason}\n") if reason else (HTTPStatus.OK, "ok\n")


def _metrics_page(app: Chervil, meter: Meter | None) -> Page:
    try:
        series = Series(app, meter)
    except MissingExtra as error:
        log.warning("%s", remedy := str(error))
        return lambda: (HTTPStatus.NOT_IMPLEMENTED, f"{remedy}\n")
    if meter:
        meter.is_scraped = True
    return lambda: (HTTPStatus.OK, series.text())
