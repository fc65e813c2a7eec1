"""A job expires by the store's clock, whatever those of its producer and its worker say."""

import pytest

from chervil import Chervil
from chervil.client.options import JobOptions
from chervil.exceptions import TaskRevokedError
from chervil.utils import units
from tests.support import stores


@pytest.fixture
def queue(store_url):
    with Chervil("test", store=store_url) as app:
        yield app.queue("work")


@pytest.mark.parametrize(("producer", "consumer"), [(-60, 0), (60, 0), (0, -60), (0, 60)])
def test_a_ttl_runs_out_on_time(queue, store, monkeypatch, producer, consumer):
    monkeypatch.setattr(units, "clock_offset", producer)
    queue.add("job", "stale", ttl=stores.SHORT)
    queue.add("job", "fresh", ttl=30)
    queue.add("job", "later", delay=30)
    stores.wait_past(store, stores.SHORT)
    monkeypatch.setattr(units, "clock_offset", consumer)
    assert [job.data for job in queue.pull_batch(3, timeout=0)] == ["fresh"]


def test_a_clock_that_steps_between_a_claim_and_the_start_expires_nothing(queue, monkeypatch):
    queue.add("job", "fresh", ttl=30)
    job = queue.pull(timeout=0)
    monkeypatch.setattr(units, "clock_offset", 60)
    assert not JobOptions.decode(job.claim.options).has_expired(job.claim)


def test_a_repeat_that_replaces_a_jobs_data_starts_its_ttl_again(queue, store):
    held = queue.add("job", "old", unique_key="k", unique_mode="rerun")
    stores.wait_past(store, stores.SHORT)
    repeated_at = store.now()
    queue.add("job", "new", unique_key="k", unique_mode="rerun", ttl=30)
    assert stores.record(store, held.id).created_at >= repeated_at - 0.002


def test_a_worker_judges_a_task_by_the_stores_clock(project, sqlite_url, monkeypatch):
    tasks = project.load("canvas", sqlite_url)
    with monkeypatch.context() as patch:
        patch.setattr(units, "clock_offset", -60)
        fresh = (tasks.add.s(1, 1).set(expires=50) | tasks.add.s(1).set(expires=50)).delay()
        patch.setattr(units, "clock_offset", 60)
        stale = tasks.add.apply_async((1, 1), expires=0.01)
    project.worker("-c", 1, "--include", "tests.apps.fast_clock")
    assert fresh.get(timeout=30) == 3
    with pytest.raises(TaskRevokedError):
        stale.get(timeout=30)
