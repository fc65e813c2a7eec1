"""The dashboard, the HTTP API and `/metrics`, as one ASGI app. It needs the extra `web`.

Every request passes `site.Guard`. Then `pages` serves people and `api` serves programs, both from
`chervil.operations`.
"""

from chervil.exceptions import MissingExtra

try:
    from chervil.admin.web.dashboard import Dashboard
except ModuleNotFoundError as error:
    raise MissingExtra.naming("The dashboard", "web") from error

__all__ = ["Dashboard"]
