"""Results that expire while their caller waits, or before it asks."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from chervil import Celery, Chervil
from chervil.client.plan import new_id
from chervil.exceptions import ResultExpired, TimeoutError
from chervil.result import ResultSet
from chervil.store.records import Outcome, OutcomeKind
from chervil.worker.maintenance import Trimmer
from tests.support.stores import tick_until, wait_past
from tests.support.waiting import wait_until


def complete(app, jobs):
    seal = app.client.statuses.seal_value
    app.client.store.settle(
        [Outcome(job.id, job.token, OutcomeKind.COMPLETE, seal(job.id, 7)) for job in jobs]
    )


def claim(app, limit=1_000):
    return app.client.store.claim(["default"], limit, 60).jobs


WAITS = {
    "delay_many": lambda results: results.get(60),
    "awaited set": lambda results: asyncio.run(ResultSet(results).aget(60)),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_for_many_reads_late_jobs_while_an_early_one_runs(store_url, wait):
    with Chervil("test", store=store_url, result_expires=0.05) as app, ThreadPoolExecutor() as pool:
        results = app.task(lambda: 7, name="t").delay_many([()] * 1_001)
        [slow], rest = claim(app, 1), claim(app)
        waiting, watched = pool.submit(WAITS[wait], results), app.client._notifier._by_id
        try:
            wait_until(lambda: len(watched) == 1_001)
            complete(app, rest)
            wait_until(lambda: len(watched) == 1)
            tick_until(app.client.store, lambda: app.job(rest[-1].id) is None)
        finally:
            complete(app, [slow, *rest[:999]])
        assert waiting.result() == [7] * 1_001


def test_the_bare_id_of_an_expired_result_raises(store_url):
    with Chervil("test", store=store_url, result_expires=0.05) as app:
        job_id = app.send_task("t").id
        wait_past(app.client.store, 0.05)
        with pytest.raises(TimeoutError):  # an old id is no reason to give up on a job that is stored
            app.AsyncResult(job_id).get(0.05)
        complete(app, claim(app))
        tick_until(app.client.store, lambda: app.job(job_id) is None)
        for wait in (
            lambda result: result.get(10),
            lambda result: result.get(10, on_interval=int),
            lambda result: asyncio.run(result.aget(10)),
            lambda result: ResultSet([result]).get(10),
            lambda result: list(result.stream(timeout=10)),
        ):
            with pytest.raises(ResultExpired):
                wait(app.AsyncResult(job_id))


def test_a_wait_on_a_new_id_with_no_record_ends_once_its_result_would_have_expired(sqlite_url):
    with Chervil("test", store=sqlite_url, result_expires=0.3) as app, pytest.raises(ResultExpired):
        app.AsyncResult(new_id()).get(10)


def test_an_id_whose_job_may_be_yet_to_come_is_waited_for(sqlite_url):
    old = "018f0000-0000-7000-8000-000000000000"
    with (
        Chervil("test", store=sqlite_url) as app,
        Celery("test", store=sqlite_url, backend=sqlite_url) as celery,
        closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as connection,
    ):
        app.counts()
        connection.execute("BEGIN")
        uncommitted = app.send_task("t", task_id=old, connection=connection)
        for result in (
            app.AsyncResult(new_id()),
            app.AsyncResult("order-1"),
            celery.AsyncResult(old),
            uncommitted,
        ):
            with pytest.raises(TimeoutError):
                result.get(0.05)


def test_a_parent_outlasts_its_expiry_until_its_dependant_has_ended(store_url):
    with Chervil("test", store=store_url, result_expires=0.05) as app:
        parent, other = app.send_task("t"), app.send_task("t")
        app.send_task("t", depends_on=parent)
        complete(app, claim(app))
        tick_until(app.client.store, lambda: app.job(other.id) is None)
        assert app.AsyncResult(parent.id).get(10) == 7


def test_keep_completed_count_spares_a_parent_until_its_dependant_has_ended(store_url):
    def run_and_trim(jobs):
        with closing(Trimmer(app.client.store)) as trimmer:
            trimmer.claimed(jobs)
            complete(app, jobs)
            trimmer.settled([Outcome(job.id, job.token, OutcomeKind.COMPLETE) for job in jobs])

    with Chervil("test", store=store_url) as app:
        parent, other = (app.send_task("t", keep_completed_count=0) for _ in range(2))
        app.send_task("t", depends_on=parent, keep_completed_count=0)
        run_and_trim(claim(app))
        wait_until(lambda: app.job(other.id) is None)
        assert app.job(parent.id)
        run_and_trim(claim(app))
        wait_until(lambda: app.job(parent.id) is None)
