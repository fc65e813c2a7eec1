"""Taskiq on Redis streams, its Redis broker that acknowledges."""

from typing import Annotated

from redis.asyncio import Redis
from taskiq import TaskiqDepends
from taskiq.depends.progress_tracker import ProgressTracker
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from bench.contenders import job

broker = RedisStreamBroker(job.URL)
if job.KEEP_RESULTS:
    broker = broker.with_result_backend(RedisAsyncResultBackend(job.URL))

_at_once = job.THREADS if job.SLEEP else 10
_options = f"--workers {job.PROCESSES} --max-async-tasks {_at_once} --max-prefetch 100 --no-parse"
WORKERS = [job.command(f"taskiq worker {__name__}:broker {_options} --log-level WARNING")]


async def plain(number, text):
    return await job.async_work(number, text)


async def reporting(number, text, tracker: Annotated[ProgressTracker, TaskiqDepends()]):
    for step in range(job.REPORTS):
        await tracker.set_progress("PROGRESS", step)
    return await job.async_work(number, text)


task = broker.task(reporting if job.SHAPE == "progress" else plain)
connect = broker.startup


async def send(number, text):
    return await task.kiq(number, text)


async def result(handle):
    # The loop's timers are no finer than 1 ms, so asking again at once is its quickest wait.
    return (await handle.wait_result(check_interval=0, timeout=job.PATIENCE)).return_value


async def waiting():
    return await Redis.from_url(job.URL).xlen(broker.queue_name)
