"""Taskiq on Redis streams, its Redis broker that acknowledges."""

from redis.asyncio import Redis
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from bench.contenders import job

broker = RedisStreamBroker(job.URL)
if job.KEEP_RESULTS:
    broker = broker.with_result_backend(RedisAsyncResultBackend(job.URL))

_at_once = job.CONCURRENCY // job.PROCESSES if job.SLEEP else 10
_options = f"--workers {job.PROCESSES} --max-async-tasks {_at_once} --max-prefetch 100 --no-parse"
WORKERS = [job.command(f"taskiq worker {__name__}:broker {_options} --log-level WARNING")]


@broker.task
async def task(number, text):
    return await job.async_work(number, text)


connect = broker.startup


async def send(number, text):
    return await task.kiq(number, text)


async def result(handle):
    # The loop's timers are no finer than 1 ms, so asking again at once is its quickest wait.
    return (await handle.wait_result(check_interval=0, timeout=job.PATIENCE)).return_value


async def waiting():
    return await Redis.from_url(job.URL).xlen(broker.queue_name)
