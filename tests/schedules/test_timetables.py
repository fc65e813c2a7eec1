"""What expressions mean. Celery is the judge of `crontab`."""

import copy
import pickle
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import celery
import celery.schedules
import pytest

from chervil import Chervil
from chervil.exceptions import ChervilError
from chervil.schedules import ParseException, cron, crontab, maybe_schedule, schedule

FIELDS = {
    "minute": (range(60), ()),
    "hour": (range(24), ()),
    "day_of_week": (range(7), ("sun", "Monday", "TUE", "wed", "thursday", "fri", "sat")),
    "day_of_month": (range(1, 32), ()),
    "month_of_year": (range(1, 13), ("jan", "February", "jun", "oct", "DEC")),
}


def random_spec(rng, span, names):
    def value():
        return rng.choice(names) if names and rng.random() < 0.4 else rng.choice(span)

    def term():
        step = rng.randint(1, len(span))
        return rng.choice([f"{value()}", f"{value()}-{value()}", f"{value()}-{value()}/{step}", f"*/{step}"])

    terms = ",".join(term() for _ in range(rng.randint(1, 3)))
    return rng.choice(["*", "*", terms, terms, rng.choice(span), rng.sample(span, 3)])


def ticks(timetable, start, count, zone=UTC):
    moment, found = datetime.fromisoformat(start).replace(tzinfo=zone).timestamp(), []
    for _ in range(count):
        moment = timetable.tick_after(moment, zone)
        found.append(datetime.fromtimestamp(moment, zone).isoformat(" ")[:19])
    return found


def test_crontab_means_what_it_does_in_celery():
    rng, compared = random.Random(5), 0
    judge, app = celery.Celery(set_as_current=False), Chervil(set_as_current=False)
    for _ in range(600):
        specs = {field: random_spec(rng, *choices) for field, choices in FIELDS.items()}
        last = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=rng.randrange(10**8))
        now = last + timedelta(seconds=rng.randrange(10 ** rng.randint(1, 7)))
        try:
            theirs = celery.schedules.crontab(**specs, app=judge, nowfun=lambda now=now: now)
        except ValueError:
            with pytest.raises(ParseException):
                crontab(**specs)
            continue
        ours = crontab(**specs, app=app, nowfun=lambda now=now: now)
        assert [getattr(ours, field) for field in FIELDS] == [getattr(theirs, field) for field in FIELDS], (
            specs
        )
        assert ours.remaining_estimate(last) == theirs.remaining_estimate(last), (specs, last)
        assert ours.is_due(last) == theirs.is_due(last), (specs, last, now)
        compared += 1
    assert compared > 550


def test_a_cron_string_takes_either_day_and_crontab_needs_both():
    assert ticks(cron("0 0 13 * fri"), "2031-01-09", 2) == ["2031-01-10 00:00:00", "2031-01-13 00:00:00"]
    assert ticks(crontab.from_string("0 0 13 * fri"), "2031-01-09", 1) == ["2031-06-13 00:00:00"]


@pytest.mark.parametrize(
    ("timetable", "expected"),
    [
        ("*/20 5 * * * *", ["2031-01-31 12:05:00", "2031-01-31 12:05:20"]),
        ("0 0 L * *", ["2031-02-28 00:00:00", "2031-03-31 00:00:00"]),
        ("0 0 * * 7", ["2031-02-02 00:00:00", "2031-02-09 00:00:00"]),
        ("@monthly", ["2031-02-01 00:00:00", "2031-03-01 00:00:00"]),
        (timedelta(hours=2), ["2031-01-31 14:01:07", "2031-01-31 16:01:07"]),
        (schedule(7_200, relative=True), ["2031-01-31 14:00:00", "2031-01-31 16:00:00"]),
        (schedule(timedelta(days=1), relative=True), ["2031-02-01 00:00:00", "2031-02-02 00:00:00"]),
    ],
)
def test_ticks(timetable, expected):
    assert ticks(maybe_schedule(timetable), "2031-01-31 12:01:07", 2, ZoneInfo("Asia/Kolkata")) == expected


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "America/Santiago"])
@pytest.mark.parametrize("expression", ["*/10 * * * *", "0 20 * * * *", "*/10 0-3,23 * * *", "15 2 * * *"])
def test_the_next_tick_is_the_same_from_any_moment_before_it(zone, expression):
    timetable, zone = cron(expression), ZoneInfo(zone)
    hours = [datetime(2031, 1, 1, tzinfo=UTC) + timedelta(hours=hour) for hour in range(365 * 24)]
    changes = [
        hour.timestamp()
        for hour in hours
        if hour.astimezone(zone).utcoffset() != (hour + timedelta(hours=1)).astimezone(zone).utcoffset()
    ]
    assert len(changes) == 2
    for change in changes:
        tick = change - 4 * 3_600
        for moment in range(int(tick), int(change) + 4 * 3_600, 150):
            while tick <= moment:
                tick = timetable.tick_after(tick, zone)
            assert timetable.tick_after(moment, zone) == tick


@pytest.mark.parametrize(
    "timetable",
    [cron("*/7 3-5 * * *"), schedule(1_234.5), *(schedule(each, True) for each in (90, 5_400, 200_000))],
    ids=repr,
)
def test_catching_up_agrees_with_going_tick_by_tick(timetable):
    zone, rng = ZoneInfo("Europe/Berlin"), random.Random(33)
    steps = [timetable.tick_after(datetime(2031, 3, 29, 21, 1, 7, tzinfo=UTC).timestamp(), zone)]
    for count in range(1, 90):
        steps.append(timetable.tick_after(steps[-1], zone))
        assert timetable.last_tick(steps[0], rng.uniform(*steps[-2:]), zone) == steps[-2]
        assert timetable.count_ticks(steps[0], steps[-2], zone) == count


def test_catching_up_finds_the_last_tick_of_a_long_outage():
    start = datetime(2031, 1, 1, tzinfo=UTC).timestamp()
    now = datetime(2041, 6, 5, 20, tzinfo=UTC).timestamp()
    latest = cron("* * 9-17 * * *").last_tick(start + 9 * 3_600, now, UTC)
    assert datetime.fromtimestamp(latest, UTC) == datetime(2041, 6, 5, 17, 59, 59, tzinfo=UTC)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda text=text: cron(text) for text in ("", "* * * *", "61 * * * *", "0 0 30 2 *", "@reboot")),
        *(lambda spec=spec: crontab(spec) for spec in (60, -1, "", "1,,2", "*/0", "5/2", "x", [], 1.5, None)),
        lambda: crontab(day_of_week=7),
        lambda: crontab(day_of_month=31, month_of_year="feb,apr"),
        lambda: crontab.from_string("* * *"),
        *(lambda value=value: maybe_schedule(value) for value in (0, -5, float("nan"), True, object())),
    ],
)
def test_a_bad_schedule_is_refused_where_it_is_written(make):
    with pytest.raises(ChervilError) as caught:
        make()
    assert isinstance(caught.value, ValueError)


def test_schedules_compare_copy_and_describe_themselves():
    weekdays = crontab(0, "7", "mon-fri")
    assert weekdays == crontab("0", 7, range(1, 6)) == copy.deepcopy(weekdays) != crontab(0, 7)
    assert pickle.loads(pickle.dumps(weekdays)) == weekdays
    assert repr(weekdays) == "crontab(minute='0', hour='7', day_of_week='mon-fri')"


def test_an_app_without_cron_schedules_does_not_import_their_parser():
    subprocess.run(
        [sys.executable, "-c", "import chervil, sys; assert 'cronsim' not in sys.modules"], check=True
    )
