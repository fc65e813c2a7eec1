"""The dashboard, the HTTP API and `/metrics`, as one ASGI app. It needs the extra `web`."""

from chervil.admin.web import Dashboard

__all__ = ["Dashboard"]
