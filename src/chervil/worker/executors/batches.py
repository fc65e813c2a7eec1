"""Gathers a child's jobs for a batch handler. To the supervisor, each job is a coroutine of its own."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from chervil.app import Chervil
from chervil.app.outcomes import released
from chervil.store.records import ClaimedJob, Outcome
from chervil.worker.channel import Lease
from chervil.worker.config import lease_seconds
from chervil.worker.lease_renewer import RENEWALS_PER_LEASE, in_doubt
from chervil.worker.runner import Runner

if TYPE_CHECKING:
    from chervil.queues.handlers import Handler

log = logging.getLogger("chervil.worker")


class Batcher:
    """Makes one call at a time, and gathers the next batch meanwhile."""

    def __init__(self, app: Chervil, runner: Runner, handler: Handler) -> None:
        self._runner = runner
        self._handler = handler
        self._client = app.client
        self._lease = lease_seconds(app.conf)
        self._gathered: dict[Lease, tuple[ClaimedJob, asyncio.Future[Outcome]]] = {}
        self._is_full = asyncio.Event()
        self._gathering_since = 0.0
        self._caller: asyncio.Task[None] | None = None

    async def run(self, job: ClaimedJob) -> Outcome:
        loop, handler = asyncio.get_running_loop(), self._handler
        if not self._gathered:
            self._gathering_since = loop.time()
        outcome: asyncio.Future[Outcome] = loop.create_future()
        self._gathered[job.id, job.token] = job, outcome
        if len(self._gathered) >= handler.batch_size:
            self._is_full.set()
        self._caller = self._caller or loop.create_task(self._call_while_gathered())
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            # One job cannot be cut out of a call. If the call does not end soon, the child is killed.
            if self._gathered.pop((job.id, job.token), None) is None:
                await asyncio.shield(outcome)
            raise

    async def _call_while_gathered(self) -> None:
        size, wait = self._handler.batch_size, self._handler.batch_wait
        while self._gathered:
            if len(self._gathered) < size:
                self._is_full.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._gathering_since + wait):
                        await self._is_full.wait()
            batch = {lease: self._gathered.pop(lease) for lease in list(self._gathered)[:size]}
            for job in await self._no_longer_ours([job for job, _ in batch.values()]):
                log.warning("Job %s is not started, since its lease is in doubt or it was cancelled", job.id)
                batch.pop((job.id, job.token))[1].set_result(released(job))
            if batch:
                outcomes = await self._runner.arun_batch([job for job, _ in batch.values()])
                for (_, future), outcome in zip(batch.values(), outcomes, strict=True):
                    future.set_result(outcome)
        self._caller = None

    async def _no_longer_ours(self, jobs: list[ClaimedJob]) -> list[ClaimedJob]:
        """A child cannot see whether its supervisor still renews, so after a long wait it asks the store."""
        if asyncio.get_running_loop().time() - self._gathering_since < self._lease / RENEWALS_PER_LEASE:
            return []
        doubted = await asyncio.to_thread(in_doubt, self._client.store, jobs, self._lease)
        return [job for job in jobs if job.id in doubted]
