"""Gathers a child's jobs for a batch handler. To the supervisor, each job is a coroutine of its own."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress

from chervil.app.outcomes import released
from chervil.queues.handlers import Processor
from chervil.queues.held import BaseHeldJob
from chervil.store.protocol import Source
from chervil.store.records import Outcome
from chervil.worker.lease_renewer import RENEWALS_PER_LEASE, in_doubt

log = logging.getLogger("chervil.worker")


class Batcher:
    """Makes one call at a time, and gathers the next batch meanwhile."""

    def __init__(self, processor: Processor, source: Source, lease: float) -> None:
        self._processor = processor
        self._source = source
        self._lease = lease
        self._gathered: dict[BaseHeldJob, asyncio.Future[Outcome]] = {}
        self._is_full = asyncio.Event()
        self._gathering_since = 0.0
        self._caller: asyncio.Task[None] | None = None

    async def run(self, job: BaseHeldJob) -> Outcome:
        loop, handler = asyncio.get_running_loop(), self._processor.handler
        if not self._gathered:
            self._gathering_since = loop.time()
        outcome: asyncio.Future[Outcome] = loop.create_future()
        self._gathered[job] = outcome
        if len(self._gathered) >= handler.batch_size:
            self._is_full.set()
        self._caller = self._caller or loop.create_task(self._call_while_gathered())
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            # One job cannot be cut out of a call. If the call does not end soon, the child is killed.
            if self._gathered.pop(job, None) is None:
                await asyncio.shield(outcome)
            raise

    async def _call_while_gathered(self) -> None:
        size, wait = self._processor.handler.batch_size, self._processor.handler.batch_wait
        while self._gathered:
            if len(self._gathered) < size:
                self._is_full.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._gathering_since + wait):
                        await self._is_full.wait()
            batch = {job: self._gathered.pop(job) for job in list(self._gathered)[:size]}
            for job in await self._no_longer_ours(list(batch)):
                log.warning("Job %s is not started, since its lease is in doubt or it was cancelled", job.id)
                batch.pop(job).set_result(released(job.claim))
            if batch:
                for future, outcome in zip(batch.values(), await self._call(list(batch)), strict=True):
                    future.set_result(outcome)
        self._caller = None

    async def _no_longer_ours(self, jobs: list[BaseHeldJob]) -> list[BaseHeldJob]:
        """A child cannot see whether its supervisor still renews, so after a long wait it asks the store."""
        if asyncio.get_running_loop().time() - self._gathering_since < self._lease / RENEWALS_PER_LEASE:
            return []
        doubted = await asyncio.to_thread(in_doubt, self._source, [job.claim for job in jobs], self._lease)
        return [job for job in jobs if job.id in doubted]

    async def _call(self, jobs: list[BaseHeldJob]) -> list[Outcome]:
        if not self._processor.handler.is_async:
            return await asyncio.to_thread(self._processor.run, jobs)
        try:
            return await self._processor.arun(jobs)
        except BaseException as error:  # nothing of ours cancels this task
            return self._processor.raised(jobs, error)
