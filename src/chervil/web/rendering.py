"""Templates, and how they show numbers, times and values.

All pages sit side by side and every link is relative, so the dashboard works under any prefix.
"""

from __future__ import annotations

import time
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import json
from starlette.requests import Request
from starlette.responses import HTMLResponse

from chervil import __version__
from chervil.operations import Action
from chervil.store.records import State
from chervil.web.site import site_of

# In the order of a job's life.
STATES = (
    *(State.WAITING, State.ACTIVE, State.DELAYED, State.BLOCKED),
    *(State.COMPLETED, State.FAILED, State.CANCELLED),
)
_UNITS = ((86_400, "d"), (3_600, "h"), (60, "min"), (1, "s"), (0.001, "ms"))
_MAGNITUDES = ((1e6, "M"), (1e3, "k"), (1, ""))


def link(page: str, /, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value not in (None, "")})
    return f"./{page}?{query}" if query else f"./{page}"


def duration(seconds: float) -> str:
    size, unit = next((each for each in _UNITS if seconds >= each[0]), _UNITS[-1])
    return f"{_rounded(seconds / size)} {unit}"


def compact(number: float) -> str:
    size, suffix = next((each for each in _MAGNITUDES if number >= each[0]), _MAGNITUDES[-1])
    return f"{_rounded(number / size)}{suffix}"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def _moment(at: float | datetime) -> datetime:
    return at if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)


def _relative(at: float | datetime) -> str:
    ago = time.time() - _moment(at).timestamp()
    if abs(ago) < 1:
        return "now"
    return f"{duration(round(ago))} ago" if ago > 0 else f"in {duration(round(-ago))}"


def _pretty(value: object, indent: int = 2) -> str:
    return value if isinstance(value, str) else json.format(json.encode(value), indent=indent).decode()


_templates = Environment(
    loader=PackageLoader("chervil.web"),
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
    relative=_relative,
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
