"""The schedulers of two apps on one store."""

from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from chervil import Chervil
from chervil.beat import celery_scheduler
from chervil.beat.celery_scheduler import open_scheduler
from chervil.store.records import Swap

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
def new_host(store_url):
    def new_host(name):
        entry = {"task": f"{name}.clean", "schedule": 3600, "last_run_at": LONG_AGO}
        settings = {"beat_scheduler": celery_scheduler.Scheduler, "beat_schedule": {"clean": entry}}
        return open_scheduler(stack.enter_context(Chervil(name, store=store_url, **settings)))

    with ExitStack() as stack:
        yield new_host


def test_an_entry_of_another_apps_name_stops_a_scheduler_from_starting(project, store_url):
    project.load("core", store_url, beat_schedule={"clean": {"task": "test.clean", "schedule": 60}})
    entries = {"clean": {"task": "billing.clean", "schedule": 60}}
    with Chervil("billing", store=store_url, beat_schedule=entries) as billing:
        open_scheduler(billing).step()
        beat = project.start("beat")
        assert beat.wait() == 1
        assert "'billing' has a schedule named 'clean'" in beat.log
        assert [(each.task, each.has_scheduler) for each in billing.list_crons()] == [("billing.clean", True)]


def test_each_app_has_one_active_scheduler_class(new_host):
    for host in (hosts := [new_host(name) for name in ("shop", "billing", "shop")]):
        host.step()
    assert sorted(job.name for job in hosts[0].app.jobs()) == ["billing.clean", "shop.clean"]


def test_a_scheduler_class_stands_by_for_one_of_the_first_release(new_host, store):
    host = new_host("shop")
    for holder, jobs in ((b"older", 0), (None, 1)):
        store.add([], [Swap("beat-turns", "Scheduler", holder)])
        host.step()
        assert len(list(host.app.jobs())) == jobs
