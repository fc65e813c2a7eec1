"""Gathers a child's jobs for a batch handler. To the supervisor, each job is a coroutine of its own."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from chervil.queues.handlers import Processor
from chervil.queues.held import BaseHeldJob
from chervil.store.records import Outcome


class Batcher:
    """Makes one call at a time, and gathers the next batch meanwhile."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._gathered: dict[BaseHeldJob, asyncio.Future[Outcome]] = {}
        self._is_full = asyncio.Event()
        self._due_at = 0.0
        self._caller: asyncio.Task[None] | None = None

    async def run(self, job: BaseHeldJob) -> Outcome:
        loop, handler = asyncio.get_running_loop(), self._processor.handler
        if not self._gathered:
            self._due_at = loop.time() + handler.batch_wait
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
        size = self._processor.handler.batch_size
        while self._gathered:
            if len(self._gathered) < size:
                self._is_full.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._due_at):
                        await self._is_full.wait()
            if batch := {job: self._gathered.pop(job) for job in list(self._gathered)[:size]}:
                for future, outcome in zip(batch.values(), await self._call(list(batch)), strict=True):
                    future.set_result(outcome)
        self._caller = None

    async def _call(self, jobs: list[BaseHeldJob]) -> list[Outcome]:
        if not self._processor.handler.is_async:
            return await asyncio.to_thread(self._processor.run, jobs)
        try:
            return await self._processor.arun(jobs)
        except BaseException as error:  # nothing of ours cancels this task
            return self._processor.raised(jobs, error)
