import time
from datetime import UTC, datetime, timedelta

import celery.schedules
import pytest

from chervil import Chervil
from chervil.beat import celery_scheduler, schedules
from chervil.beat.celery_scheduler import open_scheduler
from chervil.exceptions import ImproperlyConfigured
from chervil.schedules import ParseException, solar


class Custom(celery_scheduler.PersistentScheduler):
    pass


def test_a_subclass_of_the_persistent_scheduler_remembers_last_runs(sqlite_url):
    def run_once(**entry):
        app.conf.beat_schedule = {"daily": {"task": "report", "schedule": timedelta(days=1), **entry}}
        scheduler = open_scheduler(app)
        scheduler.step()
        scheduler.close()
        return len(list(app.jobs()))

    with Chervil(store=sqlite_url, beat_scheduler=Custom, set_as_current=False) as app:
        long_ago = datetime(2020, 1, 1, tzinfo=UTC)
        assert [run_once(last_run_at=long_ago), run_once(last_run_at=long_ago)] == [1, 1]


@pytest.mark.parametrize(
    ("name", "advice"),
    [("celery.beat:Scheduler", "add --as-celery"), ("no.where:Class", "cannot be imported")],
)
def test_a_scheduler_that_cannot_run_is_refused(sqlite_url, name, advice):
    with pytest.raises(ImproperlyConfigured, match=advice):
        open_scheduler(Chervil(store=sqlite_url, beat_scheduler=name, set_as_current=False))


@pytest.mark.parametrize("event", schedules.EVENTS)
def test_solar_events_are_celerys(event):
    now = datetime(2030, 3, 1, 1, tzinfo=UTC)
    theirs = celery.schedules.solar(event, 52.5, 13.4, nowfun=lambda: now).remaining_estimate(now)
    tick = solar(event, 52.5, 13.4).tick_after(now.timestamp(), UTC)
    assert tick - now.timestamp() == pytest.approx(theirs.total_seconds(), abs=1)
    assert solar(event, 52.5, 13.4).tick_after(tick, UTC) - tick == pytest.approx(86_400, abs=300)


def test_a_polar_night_has_no_sunrise():
    tick = solar("sunrise", 78, 15).tick_after(datetime(2030, 12, 1, tzinfo=UTC).timestamp(), UTC)
    assert time.gmtime(tick)[:2] == (2031, 2)
    with pytest.raises(ParseException, match="sunrise"):
        solar("moonrise", 0, 0)
