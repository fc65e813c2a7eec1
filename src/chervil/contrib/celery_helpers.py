"""Small things that libraries import from Celery, and that Chervil itself has no use for."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple

from chervil.app import Chervil
from chervil.app.current import current_app, get_current_app


class _Version(NamedTuple):
    major: int
    minor: int
    micro: int
    releaselevel: str = ""
    serial: str = ""


VERSION = _Version(5, 7, 0)  # the Celery whose API this is, since libraries choose their code by it
VERSION_TEXT = "5.7.0"

registry = current_app  # of which libraries read only `tasks`


def app_or_default(app: Chervil | None = None) -> Chervil:
    return app or get_current_app()


def get_full_cls_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def maybe_make_aware(dt: datetime, tz: tzinfo | None = None, naive_as_utc: bool = True) -> datetime:
    if dt.tzinfo:
        return dt
    return dt.replace(tzinfo=UTC if naive_as_utc else tz).astimezone(tz or UTC)


def maybe_timedelta(delta: float | timedelta | None) -> timedelta | None:
    return timedelta(seconds=delta) if isinstance(delta, int | float) else delta
