"""The worker that runs inside its program."""

import asyncio
import os
import signal
import sys
import threading
from urllib.parse import urlsplit

import pytest

from chervil import AsyncWorker, Chervil, Worker
from chervil.exceptions import InvalidOption, Reject, TaskRevokedError, TimeLimitExceeded
from tests.support.project import WorkerProcess
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


def double(job):
    return job.data * 2


async def double_awaited(job):
    return job.data * 2


@pytest.mark.parametrize("handler", [double, double_awaited])
def test_each_job_of_several_queues_runs_once(app, handler):
    queues, results = [app.queue("a"), app.queue("b")], []
    for start, queue in enumerate(queues):
        queue.add_bulk([("n", n) for n in range(start, 1000, 2)])
    worker, drained = Worker(queues, handler, concurrency=4), threading.Event()
    worker.on("completed", lambda job, result: results.append(result))
    worker.on("drained", drained.set)
    with worker:
        assert drained.wait(30)
    assert sorted(results) == list(range(0, 2000, 2))
    assert app.counts() == {"a": {"completed": 500}, "b": {"completed": 500}}


@pytest.mark.parametrize("caller", ["listener", "handler", "coroutine"])
def test_a_worker_can_be_stopped_from_inside(one_app, caller):
    async def stop_awaited(job):
        worker.stop()

    queue = one_app.queue("work")
    handlers = {"listener": double, "handler": lambda job: worker.stop(), "coroutine": stop_awaited}
    job, worker = queue.add("a", 1), Worker(queue, handlers[caller], close_timeout=None)
    worker.on("drained", worker.stop)
    worker.start()
    wait_until(lambda: not worker.is_running)
    assert job.state == "completed"


def test_events_follow_a_job_through_a_retry():
    def flaky(job):
        if job.attempts == 1:
            raise OSError("no luck")
        return "fine"

    with Chervil("test", store="sqlite:///:memory:") as app:
        queue, seen = app.queue("work"), []
        worker = Worker(queue, flaky)
        for event in ("ready", "active", "failed", "completed"):
            worker.on(event, lambda *about, event=event: seen.append((event, *map(str, about[1:]))))
        with worker:
            assert queue.add("a", backoff=0.01).finished(timeout=10) == "fine"
    assert seen == [("ready",), ("active",), ("failed", "no luck"), ("active",), ("completed", "fine")]


def test_a_batch_handler_gets_full_batches_then_the_rest_and_fails_single_jobs(queue):
    sizes = []

    def handle(jobs):
        sizes.append(len(jobs))
        for job in jobs:
            if job.data == 1:
                job.fail("one", retry=False)
        return [Reject("two") if job.data == 2 else job.data for job in jobs]

    jobs = queue.add_bulk([("a", n) for n in range(10)])
    with Worker(queue, handle, batch_size=4, batch_wait=0.1):
        assert jobs[-1].finished(timeout=10) == 9
    assert sizes == [4, 4, 2]
    assert sorted(job.data for job in queue.dead_letters()) == [1, 2]


def test_jobs_behind_a_slow_one_are_handed_back(queue):
    """Any of the slow jobs may start, since a claim in flight can pass jobs that are being handed back."""
    started, gate = threading.Event(), threading.Event()

    def handle(job):
        if job.name == "slow":
            started.set()
            gate.wait(60)

    queue.add_bulk([("fast", n) for n in range(300)] + [("slow", n) for n in range(11)])
    with Worker(queue, handle):
        assert started.wait(30)
        wait_until(lambda: (counts := queue.get_job_counts())["waiting"] >= 10 and counts["active"] == 1)
        gate.set()


def test_a_job_outlasts_its_lease_and_is_handed_back_at_the_close_timeout(one_app):
    queue, gate = one_app.queue("work"), threading.Event()
    job = queue.add("a")
    with Worker(queue, lambda job: gate.wait(30), close_timeout=0.05):
        wait_until(lambda: job.refresh() and job.state == "active")
        assert queue.pull(timeout=2.5) is None
    held = queue.pull()
    gate.set()
    assert (held.id, held.attempts, held.losses) == (job.id, 1, 0)


@pytest.mark.parametrize("options", [{"backoff": 0}, {"group_key": "key", "max_attempts": 1}])
@pytest.mark.parametrize("is_terminated", [False, True])
def test_nothing_follows_a_timed_out_job_while_its_thread_runs(one_app, options, is_terminated):
    queue, gate, calls = one_app.queue("work"), threading.Event(), []

    def handle(job):
        calls.append(job)
        return job is not calls[0] or gate.wait(30)

    late = queue.add("late", timeout=0.3, **options)
    follower = queue.add("next", group_key="key") if "group_key" in options else late
    with Worker(queue, handle, concurrency=3):
        wait_until(lambda: calls and calls[0].outcome)
        queue.add("unrelated", delay=0.1).finished(timeout=10)
        assert [job.name for job in calls] == ["late", "unrelated"]
        if is_terminated:
            late.cancel(terminate=True)
            if follower is not late:
                wait_until(lambda: calls[0].is_cancelled)
                queue.add("unrelated", delay=0.1).finished(timeout=10)
                assert "next" not in [job.name for job in calls]
                gate.set()
            with pytest.raises((TaskRevokedError, TimeLimitExceeded)):
                late.finished(timeout=10)
        gate.set()
        assert is_terminated or follower.finished(timeout=10)


def test_a_coroutine_is_cancelled_by_a_timeout_or_terminate_and_its_slot_goes_on(app):
    async def main():
        queue, started, cancelled = app.async_queue("work"), asyncio.Queue(), []

        async def handle(job):
            started.put_nowait(job.name)
            try:
                await asyncio.sleep(job.data)
            except asyncio.CancelledError:
                cancelled.append(job.name)
                raise
            return "woke"

        async with AsyncWorker(queue, handle):
            late = await queue.add("late", 60, timeout=0.3, max_attempts=2, backoff=0)
            with pytest.raises(TimeLimitExceeded):
                await late.finished(timeout=10)
            unwanted = await queue.add("unwanted", 60)
            while await started.get() != "unwanted":
                pass
            await unwanted.cancel(terminate=True)
            with pytest.raises(TaskRevokedError):
                await unwanted.finished(timeout=10)
            assert await (await queue.add("quick", 0)).finished(timeout=10) == "woke"
        assert cancelled == ["late", "late", "unwanted"]

    asyncio.run(main())


def test_mistakes_are_refused_where_they_are_made(one_app):
    queue = one_app.queue("work")
    with pytest.raises(InvalidOption, match=r"app\.queue"):
        Worker("work", double)
    with pytest.raises(InvalidOption, match="events are"):
        Worker(queue, double).on("done", print)
    queue.process(double)
    with pytest.raises(InvalidOption, match="already has a handler"):
        queue.process(double_awaited)


def test_a_worker_and_a_reader_ride_out_broken_connections(new_store_url):
    url = new_store_url("redis")
    with Proxy(urlsplit(url).port) as proxy, Chervil("test", store=proxy.url_for(url)) as app:
        queue, gate, errors = app.queue("work"), threading.Event(), []

        def speak(job):
            job.emit("before")
            gate.wait(30)
            job.emit("after")

        worker = Worker(queue, speak)
        worker.on("error", errors.append)
        with worker:
            stream = queue.add("a").stream(timeout=30)
            assert next(stream).data == "before"
            proxy.reset()
            wait_until(lambda: errors)
            gate.set()
            assert [chunk.data for chunk in stream] == ["after"]
            assert queue.add("b").finished(timeout=30) is None


_FREEZES_ITSELF = """
import os, signal, sys
from chervil import Chervil, Worker
from tests.support.inside import note

def handle(jobs):
    for job in jobs:
        note("start", job.data)
    if jobs[0].data == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)

queue = Chervil(store=sys.argv[1], worker_lease=1).queue("work")
with Worker(queue, handle, concurrency=2, batch_size=2, batch_wait=0.3) as worker:
    worker.join()
"""


def test_a_frozen_worker_does_not_start_the_batch_that_it_gathered(project, new_store_url):
    with Chervil("test", store=(url := new_store_url("redis")), worker_lease=1) as app:
        queue = app.queue("work")
        *_, gathered = queue.add_bulk([("a", "freeze"), ("a", "beside"), ("a", "gathered")])
        command = [sys.executable, "-c", _FREEZES_ITSELF, url]
        project.workers.append(frozen := WorkerProcess(command, project.folder / "log", os.environ))
        os.waitid(os.P_PID, frozen.pid, os.WSTOPPED | os.WEXITED)
        while gathered.refresh() and gathered.state != "completed":
            for job in queue.pull_batch(3, timeout=0.1):
                job.ack()
        before = project.keys("start")
        frozen.signal(signal.SIGCONT)
        queue.add("a", "later").finished(timeout=30)
        assert project.keys("start").count("gathered") == before.count("gathered")


def test_a_batch_may_be_gathered_for_longer_than_a_lease(sqlite_url):
    with Chervil("test", store=sqlite_url, worker_lease=1) as app:
        queue = app.queue("work")
        with Worker(queue, lambda jobs: ["ran"], batch_size=2, batch_wait=1.1):
            assert queue.add("a").finished(timeout=10) == "ran"
