"""BullMQ's Python library on Redis. Run as a program, it is one worker process."""

import asyncio

import uvloop
from bullmq import Job, Queue, Worker

from bench.contenders import job

WORKERS = [job.command(f"python -m {__name__}")] * job.PROCESSES

_options = {"removeOnComplete": not job.KEEP_RESULTS}
queue = Queue("bench", {"connection": job.URL})
unserved = Queue(job.UNSERVED, {"connection": job.URL})


async def send(number, text):
    return await _add(queue, number, text, is_unique=job.SHAPE == "unique")


async def send_many(jobs):
    added = await queue.addBulk([{"name": "task", "data": data, "opts": _options} for data in jobs])
    return [each.id for each in added]


async def result(handle):
    async with asyncio.timeout(job.PATIENCE):
        while not (stored := await Job.fromId(queue, handle)).finishedOn:
            pass  # each read is a round trip, which paces the loop
    return stored.returnvalue


async def waiting():
    return await queue.getWaitingCount()


async def _add(to, number, text, is_unique):
    options = _options | {"deduplication": {"id": str(number)}} if is_unique else _options
    return (await to.add("task", [number, text], options)).id


async def _process(claimed, token):
    if job.SHAPE == "progress":
        for step in range(job.REPORTS):
            await claimed.updateProgress(step)
    elif job.SHAPE == "keyed":
        await _add(unserved, *claimed.data, is_unique=True)
    return await job.async_work(*claimed.data)


async def _serve():
    concurrency = job.THREADS if job.SLEEP else 4
    options = {"connection": job.URL, "concurrency": concurrency, "autorun": False}
    await Worker(queue.name, _process, options).run()


if __name__ == "__main__":
    uvloop.run(_serve())
