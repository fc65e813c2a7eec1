"""PgQueuer on asyncpg. It keeps no results. Run as a program, it is one worker process."""

import asyncio
import contextlib
import json

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from bench.contenders import job

BATCH = 200
# It claims without limit, so of two processes one would take all the slow jobs.
WORKERS = [job.command(f"python -m {__name__}")] * (1 if job.SLEEP else job.PROCESSES)

queries: Queries


async def connect():
    global queries
    queries = await _open()
    await queries.install()


async def send(number, text):
    return await queries.enqueue("task", json.dumps((number, text)).encode())


async def send_many(jobs):
    payloads = [json.dumps(arguments).encode() for arguments in jobs]
    return await queries.enqueue(["task"] * len(jobs), payloads, [0] * len(jobs))


async def waiting():
    return sum(row.count for row in await queries.queue_size())


async def _open():
    return Queries(AsyncpgDriver(await asyncpg.connect(job.URL)))


async def _serve():
    manager = QueueManager(await _open())
    # Its own concurrency limit would also shrink its batches.
    slots = asyncio.Semaphore(job.CONCURRENCY) if job.SLEEP else contextlib.nullcontext()

    @manager.entrypoint("task")
    async def task(claimed):
        async with slots:
            await job.async_work(*json.loads(claimed.payload))

    await manager.run(batch_size=BATCH)


if __name__ == "__main__":
    uvloop.run(_serve())
