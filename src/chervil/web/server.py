"""Serves a dashboard until it is told to stop."""

from __future__ import annotations

import socket

import uvicorn

from chervil.exceptions import ImproperlyConfigured
from chervil.web.dashboard import Dashboard
from chervil.web.rendering import compile_templates

_FAREWELL_SECONDS = 10


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise ImproperlyConfigured(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error
    # Connections inherit this. Without it, each reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    def __init__(self, dashboard: Dashboard) -> None:
        compile_templates()
        # No access log: the link that logs in holds the token.
        config = uvicorn.Config(
            dashboard,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=_FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._dashboard = dashboard

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._dashboard.site.stop_waiting()
        await super().shutdown(sockets)
