"""Schedules, asked about a fixed moment: Wednesday 15 January 2025, 10:20 UTC."""

from datetime import UTC, datetime, timedelta

from tests.oracle.app import add, new_app, schedules
from tests.oracle.observe import refuses

NOW = datetime(2025, 1, 15, 10, 20, tzinfo=UTC)
crontab = schedules.crontab


def next_run(zone="UTC", **fields):
    app = new_app(timezone=zone)
    now = NOW.astimezone(app.timezone)
    wait = crontab(**fields, nowfun=lambda: now, app=app).remaining_estimate(now)
    return str(NOW + wait)


def every_minute():
    return next_run()


def at_midnight():
    return next_run(minute=0, hour=0)


def every_third_hour():
    return next_run(minute=0, hour="*/3")


def every_minute_of_a_day():
    return next_run(day_of_week="sunday")


def lists_and_ranges():
    return next_run(minute="*/10", hour="3,17-19", day_of_week="thu,fri")


def on_even_days():
    return next_run(minute=0, hour=0, day_of_month="2-30/2")


def once_a_year():
    return next_run(minute=0, hour=0, day_of_month=11, month_of_year=5)


def first_month_of_each_quarter():
    return next_run(minute=0, hour=0, day_of_month=1, month_of_year="*/3")


def weekday_and_day_must_both_match():
    return next_run(minute=0, hour=0, day_of_month=13, day_of_week="fri")


def in_the_zone_of_the_app():
    return next_run("Asia/Tokyo", minute=30, hour=7)


def fields_are_sets():
    entry = crontab(minute="*/20", hour=[1, 2], day_of_week="fri-mon")
    return entry.minute, entry.hour, entry.day_of_week


def from_a_string():
    return crontab.from_string("5 4 * * 1") == crontab(minute=5, hour=4, day_of_week=1)


def out_of_range():
    return refuses(ValueError, crontab, minute=60), refuses(ValueError, crontab, day_of_week="someday")


def crontab_is_due():
    entry = crontab(minute=20, nowfun=lambda: NOW, app=new_app())
    return tuple(entry.is_due(NOW - timedelta(minutes=30))), tuple(entry.is_due(NOW))


def interval_is_due():
    entry = schedules.schedule(timedelta(seconds=30), nowfun=lambda: NOW, app=new_app())
    return [tuple(entry.is_due(NOW - timedelta(seconds=ago))) for ago in (10, 40)]


def numbers_become_intervals():
    return schedules.maybe_schedule(30).run_every, schedules.maybe_schedule(timedelta(minutes=1)).seconds


def added_entry():
    app = new_app()
    app.finalize()
    key = app.add_periodic_task(10, add.s(1, 2), name="sum", expires=5)
    return key, app.conf.beat_schedule[key]


def added_entry_is_named_after_its_call():
    return new_app().add_periodic_task(10, add.s(1, 2))
