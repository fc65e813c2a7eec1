"""Chervil's async queue and in-process worker. Run as a program, it is one worker process."""

import asyncio

from bench.contenders import job
from chervil import AsyncWorker, Chervil

WORKERS = [job.command(f"python -m {__name__}")] * job.PROCESSES
GROUPS = 1_000

new_event_loop = asyncio.new_event_loop  # uvloop is no dependency of ours

queue = Chervil("bench", store=job.URL).async_queue("bench")
_options = {} if job.KEEP_RESULTS else {"keep_completed_age": 0}


async def send(number, text):
    return (await queue.add("task", [number, text], **_options)).id


async def send_many(jobs, keys=None):
    if keys == "blocked":
        await queue.add_bulk([("task", data) for data in jobs], group_key="blocked")
        await queue.pull(lease=3_600)  # the key's first job is never settled, which blocks the rest
        return []
    if keys is None:
        specs = [("task", data) for data in jobs]
    else:
        spread = GROUPS if keys == "group_key" else 2**62
        specs = [{"name": "task", "data": data, keys: str(data[0] % spread)} for data in jobs]
    return [each.id for each in await queue.add_bulk(specs, **_options)]


async def result(handle):
    return await (await queue.get_job(handle)).finished(job.PATIENCE)


async def waiting():
    return await queue.count()


async def _process(claimed):
    return await job.async_work(*claimed.data)


async def _serve():
    async with AsyncWorker(queue, _process, concurrency=4) as worker:
        await worker.join()


if __name__ == "__main__":
    asyncio.run(_serve())
