"""Chunks, logs and events."""

import asyncio
import threading

import pytest

from chervil import Chervil
from chervil.exceptions import JobFailed, PayloadTooLarge
from tests.support.waiting import wait_until


def test_a_reader_that_comes_back_misses_no_chunk(queue):
    job = queue.add("a", max_attempts=2, backoff=0)
    held = queue.pull()
    held.emit("one")
    first = next(job.stream())
    with pytest.raises(TimeoutError, match=f"after={first.id}"):
        next(job.stream(after=first.id, timeout=0.01))
    held.emit("two")
    held.fail("again")
    held = queue.pull(timeout=10)
    held.emit("three")
    held.fail("broken")
    stream = job.stream(after=first.id)
    assert [(chunk.data, chunk.attempt) for chunk in (next(stream), next(stream))] == [
        ("two", 1),
        ("three", 2),
    ]
    with pytest.raises(JobFailed, match="broken"):
        next(stream)


def test_a_job_has_progress_logs_and_events(queue):
    job = queue.add("a")
    held = queue.pull()
    held.progress({"done": 1})
    held.log("working")
    assert (job.last_progress, [line.data for line in job.logs()]) == ({"done": 1}, ["working"])
    held.ack(7)
    events = [(event.kind, event.data) for event in job.events()]
    assert events == [("progress", {"done": 1}), ("log", "working"), ("completed", 7)]


def test_a_full_stream_refuses_more_and_keeps_what_it_has(sqlite_url):
    with Chervil("test", store=sqlite_url, max_stream_bytes=1_000) as app:
        queue = app.queue("work")
        job = queue.add("a", backoff=0)
        held = queue.pull()
        held.emit("x" * 600)
        held.fail("again")
        held = queue.pull(timeout=10)
        with pytest.raises(PayloadTooLarge, match="max_stream_bytes"):
            held.emit("y" * 600)
        held.ack()
        assert [chunk.data for chunk in job.stream()] == ["x" * 600]


def test_a_queue_keeps_events_only_once_asked(queue):
    queue.add("a")
    queue.pull().ack()
    start = queue.record_events()
    job = queue.add("a")
    held = queue.pull()
    held.progress(50)
    held.ack()
    events = list(queue.events(after=0, timeout=0))
    assert [event.kind for event in events] == ["waiting", "active", "progress", "completed"]
    assert ({event.job_id for event in events}, events[2].data) == ({job.id}, 50)
    assert events[0].id > start
    assert list(queue.events(after=events[1].id, timeout=0)) == events[2:]


def test_events_stop_when_nobody_has_read_for_a_while(one_app):
    one_app.conf.queue_events_linger = 1
    queue = one_app.queue("work")
    queue.record_events()
    assert queue.get_limits().events
    queue.pull()  # which starts upkeep
    wait_until(lambda: not queue.get_limits().events)


def test_many_async_readers_share_a_few_threads(app):
    async def main():
        queue = app.async_queue("work")
        job = await queue.add("a")

        async def read():
            return [chunk.data async for chunk in job.stream(timeout=30)]

        before = threading.active_count()
        readers = asyncio.gather(*(read() for _ in range(100)))
        held = await queue.pull()
        for word in "abc":
            await held.emit(word)
        assert threading.active_count() - before < 50
        await held.ack()
        assert await readers == [list("abc")] * 100

    asyncio.run(main())
