"""BullMQ's Python library on Redis. Run as a program, it is one worker process."""

import asyncio

import uvloop
from bullmq import Job, Queue, Worker

from bench.contenders import job

WORKERS = [job.command(f"python -m {__name__}")] * job.PROCESSES

_options = {"removeOnComplete": not job.KEEP_RESULTS}
queue = Queue("bench", {"connection": job.URL})


async def send(number, text):
    return (await queue.add("task", [number, text], _options)).id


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


async def _process(claimed, token):
    return await job.async_work(*claimed.data)


async def _serve():
    concurrency = job.CONCURRENCY // job.PROCESSES if job.SLEEP else 4
    options = {"connection": job.URL, "concurrency": concurrency, "autorun": False}
    await Worker(queue.name, _process, options).run()


if __name__ == "__main__":
    uvloop.run(_serve())
