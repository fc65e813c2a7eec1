"""Templates, and how they show numbers, times and values.

All pages sit side by side and every link is relative, so the dashboard works under any prefix.
"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import json
from starlette.requests import Request
from starlette.responses import HTMLResponse

from chervil import __version__
from chervil.admin.web.site import site_of
from chervil.operations import Action
from chervil.store.records import State
from chervil.utils.units import compact, duration, relative

# In the order of a job's life.
STATES = (
    *(State.WAITING, State.ACTIVE, State.DELAYED, State.BLOCKED),
    *(State.COMPLETED, State.FAILED, State.CANCELLED),
)


def link(page: str, /, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value not in (None, "")})
    return f"./{page}?{query}" if query else f"./{page}"


def _moment(at: float | datetime) -> datetime:
    return at if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)


def _pretty(value: object, indent: int = 2) -> str:
    return value if isinstance(value, str) else json.format(json.encode(value), indent=indent).decode()


_templates = Environment(
    loader=PackageLoader("chervil.admin.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(link=link, STATES=STATES, ACTIONS=list(Action), version=__version__)
_templates.filters.update(
    number="{:,}".format,
    duration=duration,
    compact=compact,
    moment=_moment,
    relative=lambda at: relative(_moment(at).timestamp()),
    pretty=_pretty,
)


def compile_templates() -> None:
    """So that the first view of a page is as quick as the rest."""
    for name in _templates.list_templates():
        _templates.get_template(name)


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    site, query = site_of(request), dict(request.query_params)
    page = request.scope["path"].rpartition("/")[2]
    done, changed = query.pop("done", ""), query.pop("changed", "")
    shared = {
        "site": site,
        "page": page,
        "query": query,
        "here": link(page, **query).removeprefix("./"),
        "done": done,
        "changed": int(changed) if changed.isdecimal() and len(changed) < 13 else 0,
        "status": status,
    }
    return HTMLResponse(_templates.get_template(template).render(shared | values), status)
