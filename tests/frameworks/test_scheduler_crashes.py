"""A Celery-style scheduler that dies between sending a tick and recording it."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from chervil import Chervil
from chervil.beat import celery_scheduler
from chervil.store.records import Delete

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


class Crashing(celery_scheduler.PersistentScheduler):
    def reserve(self, entry):
        raise SystemExit


@pytest.fixture
def app(store_url):
    with Chervil(store=store_url, set_as_current=False) as app:
        yield app


def crash_after_sending(app, every, **options):
    entry = {"task": "report", "schedule": every, "last_run_at": LONG_AGO, "options": options}
    app.conf.beat_schedule = {"report": entry}
    with pytest.raises(SystemExit):
        Crashing(app).tick()


def take_jobs(app):
    return app.client.change([job.id for job in app.jobs()], Delete())


@pytest.mark.parametrize("options", [{}, {"link": {"task": "after"}}])
def test_the_tick_is_not_repeated_even_if_its_job_has_left_no_record(app, options):
    crash_after_sending(app, timedelta(days=1), **options)
    assert take_jobs(app)
    for _ in range(2):
        celery_scheduler.PersistentScheduler(app).tick()
    assert take_jobs(app) == []


def test_a_tick_that_came_due_since_the_crash_is_sent(app):
    crash_after_sending(app, 0.01)
    time.sleep(0.02)
    successor = celery_scheduler.PersistentScheduler(app)
    successor.tick()
    assert len(take_jobs(app)) == 1
    successor.tick()
    assert len(take_jobs(app)) == 1


def test_a_stalled_scheduler_cannot_send_what_its_successor_has(app, store_url):
    class Stalling(celery_scheduler.PersistentScheduler):
        def apply_entry(self, entry, producer=None):
            with Chervil(store=store_url, beat_schedule=app.conf.beat_schedule) as other:
                celery_scheduler.PersistentScheduler(other).tick()
            super().apply_entry(entry)

    app.conf.beat_schedule = {"report": {"task": "report", "schedule": 3600, "last_run_at": LONG_AGO}}
    Stalling(app).tick()
    assert len(take_jobs(app)) == 1


def test_django_celery_beats_rows_fire_once(new_site, sqlite_url):
    site = new_site(DJANGO_SETTINGS_MODULE="settings", CHERVIL_STORE_URL=sqlite_url)
    site.write(
        "settings.py",
        """
        SECRET_KEY, INSTALLED_APPS = "key", ["django_celery_beat"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
        """,
    )
    assert site.evaluate(
        """
        import chervil.as_celery, contextlib, datetime, django, json
        from django.core.management import call_command
        from django.utils.timezone import now
        app = chervil.Celery()
        django.setup()
        call_command("migrate", verbosity=0)
        from django_celery_beat import models, schedulers

        class Crashing(schedulers.DatabaseScheduler):
            def reserve(self, entry):
                raise SystemExit

        daily = models.IntervalSchedule.objects.create(every=1, period="days")
        clocked = models.ClockedSchedule.objects.create(clocked_time=now())
        for name, fields in [
            ("daily", {"interval": daily, "last_run_at": now() - datetime.timedelta(days=2)}),
            ("once", {"clocked": clocked, "one_off": True}),
        ]:
            models.PeriodicTask.objects.create(name=name, task=name, **fields)
            with contextlib.suppress(SystemExit):
                Crashing(app=app).tick()
            for _ in range(3):
                schedulers.DatabaseScheduler(app=app).tick()
        print(json.dumps(sorted(job.name for job in app.jobs())))
        """
    ) == ["daily", "once"]
