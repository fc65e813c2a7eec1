"""PgQueuer on asyncpg. It keeps no results. Run as a program, it is one worker process."""

import asyncio
import contextlib
import json

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from bench.contenders import job

# Unless it is given a most, it claims without limit, so of two processes one would take all the slow jobs.
_processes = 1 if job.SLEEP and not job.PRODUCTION else job.PROCESSES
_claims = {"batch_size": 100, "max_concurrent_tasks": 500} if job.PRODUCTION else {"batch_size": 200}
WORKERS = [job.command(f"python -m {__name__}")] * _processes

connection: asyncpg.Connection
queries: Queries


async def connect(senders=job.PRODUCERS):
    global connection, queries
    connection = await asyncpg.connect(job.URL)
    if senders > 1:
        queries = Queries(
            AsyncpgPoolDriver(await asyncpg.create_pool(job.URL, min_size=senders, max_size=senders))
        )
    else:
        queries = Queries(AsyncpgDriver(connection))


async def install():
    await queries.install()


async def send(number, text):
    payload = json.dumps((number, text)).encode()
    if job.SHAPE == "transaction":
        async with connection.transaction():
            await connection.execute(job.ORDER)
            return await queries.enqueue("task", payload)
    return await queries.enqueue("task", payload, dedupe_key=str(number) if job.SHAPE == "unique" else None)


async def send_many(jobs):
    payloads = [json.dumps(arguments).encode() for arguments in jobs]
    return await queries.enqueue(["task"] * len(jobs), payloads, [0] * len(jobs))


async def waiting():
    return sum(row.count for row in await queries.queue_size())


async def _serve():
    await connect(job.THREADS // 4 if job.SHAPE == "keyed" else 1)
    manager = QueueManager(Queries(AsyncpgDriver(connection)))
    # Its own concurrency limit would also shrink its batches.
    slots = asyncio.Semaphore(job.CONCURRENCY // _processes) if job.SLEEP else contextlib.nullcontext()

    @manager.entrypoint("task")
    async def task(claimed):
        async with slots:
            number, text = json.loads(claimed.payload)
            if job.SHAPE == "keyed":
                await queries.enqueue(job.UNSERVED, claimed.payload, dedupe_key=str(number))
            await job.async_work(number, text)

    await manager.run(**_claims)


if __name__ == "__main__":
    uvloop.run(_serve())
