"""For producers and workers in other languages. Data and results pass through whole, with nothing hidden."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from starlette.requests import Request

from chervil.admin.web.api import schemas
from chervil.admin.web.api.endpoints import Api, format_of_reply
from chervil.admin.web.api.events import EventStream, resume_point
from chervil.admin.web.site import no_such_job, site_of
from chervil.app.job import AsyncJob
from chervil.client.waiter import Watch
from chervil.exceptions import DecodeError, TimeoutError
from chervil.operations.display import Opener
from chervil.queues import HeldJob
from chervil.store.records import ENDED, State

api = Api()


@api("POST", "/queues/{queue}/jobs")
async def add_job(request: Request, queue: str, body: schemas.NewJob) -> schemas.Added:
    """Add a job. The reply comes once the store has committed it."""
    job = await site_of(request).async_queue(queue).add(body.name, body.data, **_given(body.options))
    return schemas.Added(job.id, job.is_duplicate)


@api("POST", "/queues/{queue}/jobs/bulk")
def add_jobs(request: Request, queue: str, body: schemas.NewJobs) -> schemas.AddedMany:
    """Add many jobs. If one is invalid, none is added. An error's `stored` and `uncertain` say which were."""
    specs = [
        {"name": job.name, "data": job.data, **job.options.given()} if job.options else (job.name, job.data)
        for job in body.jobs
    ]
    jobs = site_of(request).queue(queue).add_bulk(specs, **_given(body.options))
    duplicates = [index for index, job in enumerate(jobs) if job.is_duplicate]
    return schemas.AddedMany([job.id for job in jobs], duplicates)


@api("POST", "/tasks/{name}")
async def call_task(request: Request, name: str, body: schemas.TaskCall) -> schemas.Sent:
    """Call a Python task by its name."""
    options = {"task_id" if key == "job_id" else key: value for key, value in _given(body.options).items()}
    return schemas.Sent((await site_of(request).app.asend_task(name, body.args, body.kwargs, **options)).id)


@api("POST", "/queues/{queue}/pull")
async def pull_jobs(request: Request, queue: str, body: schemas.Pull) -> schemas.Pulled:
    """Take jobs under a lease. The reply comes as soon as there is one, or empty after `wait`."""
    site, encode, pulled = site_of(request), format_of_reply(request).encode, []
    pulling = site.async_queue(queue).pull_batch(body.limit, body.wait, lease=body.lease)
    for job in await site.while_connected(request, pulling):
        try:
            encode(job.data)
        except DecodeError as error:  # which must not cost its neighbours their leases
            await job.fail(error, retry=False)
        else:
            pulled.append(schemas.PulledJob(job.id, job.token, job.name, job.data, job.attempts))
    return schemas.Pulled(pulled)


@api("POST", "/queues/{queue}/jobs/{id}/heartbeat")
def heartbeat(request: Request, queue: str, id: str, body: schemas.Heartbeat) -> schemas.Renewed:
    """Extend a lease, and report progress or a line of log."""
    job = _held(request, queue, id, body)
    job.heartbeat(body.lease)
    if body.progress is not None:
        job.progress(body.progress)
    if body.log is not None:
        job.log(body.log)
    return schemas.Renewed(job.is_cancelled)


@api("POST", "/queues/{queue}/jobs/{id}/ack")
def ack_job(request: Request, queue: str, id: str, body: schemas.Ack) -> None:
    """Complete a job, with its result."""
    _held(request, queue, id, body).ack(body.result)


@api("POST", "/queues/{queue}/ack")
def ack_jobs(request: Request, queue: str, body: schemas.Acks) -> schemas.Acked:
    """Complete many jobs. One whose lease is lost does not stop the others."""
    served = site_of(request).queue(queue)
    held = served.attach_bulk([(each.id, each.token) for each in body.jobs])
    lost = {*served.ack_bulk([(job, each.result) for job, each in zip(held, body.jobs, strict=True) if job])}
    return schemas.Acked([index for index, job in enumerate(held) if job is None or job in lost])


@api("POST", "/queues/{queue}/jobs/{id}/fail")
def fail_job(request: Request, queue: str, id: str, body: schemas.Fail) -> None:
    """End this attempt. With none left, or without `retry`, the job becomes a dead letter."""
    _held(request, queue, id, body).fail(body.error, body.retry)


@api("POST", "/queues/{queue}/jobs/{id}/release")
def release_job(request: Request, queue: str, id: str, body: schemas.Release) -> None:
    """Hand a job back, and use no attempt."""
    _held(request, queue, id, body).release(body.delay)


@api("GET", "/jobs/{id}/result")
async def get_result(request: Request, id: str, query: schemas.Waiting) -> schemas.Ending:
    """Wait for a job to end. If it has not after `wait`, only its state is given."""
    site, job = site_of(request), await _find(request, id)
    if query.wait and job.state not in ENDED:
        watch = Watch([id], query.wait, exist=True, until_failure=False)
        with suppress(TimeoutError):
            await site.while_connected(request, site.app.client.await_(watch))
        job = await _find(request, id)
    if job.state is State.COMPLETED:
        return schemas.Ending(job.state, result=job.result)
    error = Opener.of(site.app).failure(job.record, with_traceback=True) if job.state in ENDED else None
    return schemas.Ending(job.state, error=error)


@api("GET", "/jobs/{id}/events")
async def follow_job(request: Request, id: str, query: schemas.Following) -> EventStream:
    """Follow a job's progress, log, chunks and retries from the start. The last event is its ending."""
    after, job = resume_point(request, query) or 0, await _find(request, id)
    return EventStream(request, job.events(after))


@api("GET", "/queues/{queue}/events")
async def follow_queue(request: Request, queue: str, query: schemas.Following) -> EventStream:
    """Follow a queue's changes of state and progress, from now on."""
    followed, after = site_of(request).async_queue(queue), resume_point(request, query)
    return EventStream(request, followed.events(await followed.record_events() if after is None else after))


def _given(options: schemas.Strict | None) -> dict[str, Any]:
    return options.given() if options else {}


def _held(request: Request, queue: str, job_id: str, body: schemas.Held) -> HeldJob:
    return site_of(request).queue(queue).attach(job_id, body.token)


async def _find(request: Request, job_id: str) -> AsyncJob:
    app = site_of(request).app

    def find() -> AsyncJob:
        if (job := app.job(job_id)) is None:
            raise no_such_job(job_id)
        return AsyncJob(app, job.record)

    return await asyncio.to_thread(find)
