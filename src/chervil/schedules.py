"""When things run: intervals, Celery's `crontab`, cron strings, the sun and single moments."""

from chervil.beat.schedules import (
    BaseSchedule,
    ParseException,
    cron,
    crontab,
    maybe_schedule,
    once,
    schedstate,
    schedule,
    solar,
)

__all__ = [
    "BaseSchedule",
    "ParseException",
    "cron",
    "crontab",
    "maybe_schedule",
    "once",
    "schedstate",
    "schedule",
    "solar",
]
