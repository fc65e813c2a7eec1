"""Runs the jobs of queues that have a `@queue.process` handler, in a child, beside its tasks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chervil.queues.handlers import Processor
from chervil.store.records import ClaimedJob, Outcome
from chervil.worker.catalog import Catalog
from chervil.worker.config import lease_seconds
from chervil.worker.runner import Runner, SoftLimit

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.worker.executors.batches import Batcher


class HandlingRunner(Runner):
    def __init__(self, app: Chervil, hostname: str, catalog: Catalog) -> None:
        super().__init__(app, hostname)
        self._catalog = catalog
        self._processors = {
            queue: Processor(app, handler, self.verdicts) for queue, handler in app.handlers.items()
        }
        self._batchers: dict[str, Batcher] = {}

    def run(self, job: ClaimedJob, soft_limit: SoftLimit) -> Outcome:
        if not self._catalog.is_for_handler(job):
            return super().run(job, soft_limit)
        processor = self._processors[job.queue]
        jobs, refused = processor.open([job])
        return (refused or processor.run(jobs))[0]

    async def arun(self, job: ClaimedJob) -> Outcome:
        if not self._catalog.is_for_handler(job):
            return await super().arun(job)
        processor = self._processors[job.queue]
        jobs, refused = processor.open([job])
        if refused or not processor.handler.takes_batches:
            return (refused or await processor.arun(jobs))[0]
        if job.queue not in self._batchers:
            from chervil.worker.executors.batches import Batcher  # asyncio is slow to import

            self._batchers[job.queue] = Batcher(processor, self._client.store, lease_seconds(self._app.conf))
        return await self._batchers[job.queue].run(jobs[0])
