"""The dashboard, the HTTP API and `/metrics`, as one ASGI app. It needs the extra `web`.

Every request passes the `guard`. Then `pages` draw what `chervil.operations` answers, `forms` act on
it, and `api` does both for programs.
"""

from chervil.exceptions import MissingExtra

try:
    from chervil.admin.web.dashboard import Dashboard
except ModuleNotFoundError as error:
    raise MissingExtra.naming("The dashboard", "web") from error

__all__ = ["Dashboard"]
