"""Serves a dashboard until it is told to stop."""

from __future__ import annotations

import socket

import uvicorn

from chervil.exceptions import ImproperlyConfigured
from chervil.web.dashboard import Dashboard

_FAREWELL_SECONDS = 10


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ImproperlyConfigured(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error


class Server(uvicorn.Server):
    def __init__(self, dashboard: Dashboard) -> None:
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
        self._dashboard.site.stopping.set()
        await super().shutdown(sockets)
