"""Calls a queue's handler and turns what it does into outcomes, for either kind of worker."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from chervil.app.outcomes import Outcomes
from chervil.client.reports import lease_lost
from chervil.exceptions import InvalidOption
from chervil.queues.held import AsyncHeldJob, BaseHeldJob, HeldJob, open_job
from chervil.store.records import MAX_BATCH_JOBS, ClaimedJob, Outcome
from chervil.telemetry.hooks import handler_edge
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil

BATCH_WAIT_SECONDS = 0.05


class Handler:
    """With a `batch_size`, the function is given a list of jobs instead of one."""

    def __init__(
        self, function: Callable[[Any], Any], batch_size: int | None, batch_wait: units.Duration
    ) -> None:
        if not callable(function):
            raise InvalidOption(f"A handler is a function that takes a job, not {function!r:.80}.")
        self.function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.takes_batches = batch_size is not None
        self.needs_loop = self.is_async or self.takes_batches  # in `chervil worker`
        self.batch_size = units.whole_number(
            "batch_size", 1 if batch_size is None else batch_size, 1, MAX_BATCH_JOBS
        )
        self.batch_wait = units.time_limit("batch_wait", batch_wait) or 0.0


class Processor:
    """The custodian of the jobs that a handler is given: what `ack` or `fail` says holds when it returns."""

    def __init__(self, app: Chervil, handler: Handler, verdicts: Outcomes) -> None:
        self.handler = handler
        self.verdicts = verdicts
        self._app = app
        self._kind: type[BaseHeldJob] = AsyncHeldJob if handler.is_async else HeldJob

    def open(self, claims: Iterable[ClaimedJob]) -> tuple[list[BaseHeldJob], list[Outcome]]:
        """The jobs to run, and the outcomes of those that must not."""
        jobs, refused = [], []
        for claim in claims:
            job = open_job(self._kind, self._app, claim, self)
            if isinstance(job, Outcome):
                refused.append(job)
            else:
                jobs.append(job)
        return jobs, refused

    def run(self, jobs: list[BaseHeldJob]) -> list[Outcome]:
        try:
            if handler_edge.receivers:
                handler_edge.send(self.handler, call=id(jobs), is_start=True)
            returned = self.handler.function(list(jobs) if self.handler.takes_batches else jobs[0])
            if inspect.iscoroutine(returned):
                returned.close()
                raise InvalidOption("The handler returned a coroutine. Make it an `async def` itself.")
            return self._returned(jobs, returned)
        except BaseException as error:  # such as a call of sys.exit
            return self.raised(jobs, error)
        finally:
            if handler_edge.receivers:
                handler_edge.send(self.handler, call=id(jobs), is_start=False)

    async def arun(self, jobs: list[BaseHeldJob]) -> list[Outcome]:
        """Lets through whatever is not an `Exception`, since only the caller knows if it cancelled."""
        try:
            if handler_edge.receivers:
                handler_edge.send(self.handler, call=id(jobs), is_start=True)
            returned = await self.handler.function(list(jobs) if self.handler.takes_batches else jobs[0])
            return self._returned(jobs, returned)
        except Exception as error:
            return self.raised(jobs, error)
        finally:
            if handler_edge.receivers:
                handler_edge.send(self.handler, call=id(jobs), is_start=False)

    def raised(self, jobs: list[BaseHeldJob], error: BaseException) -> list[Outcome]:
        return [job.outcome or job.failed(error) for job in jobs]

    async def settle(self, job: BaseHeldJob, outcome: Outcome) -> None:
        self.extend(job, None)
        job.outcome = outcome

    def extend(self, job: BaseHeldJob, lease: float | None) -> None:
        if job.outcome is not None:
            raise lease_lost(job.id)

    def _returned(self, jobs: list[BaseHeldJob], returned: Any) -> list[Outcome]:
        if not self.handler.takes_batches:
            return [jobs[0].outcome or _completed(jobs[0], returned)]
        results = [None] * len(jobs) if returned is None else returned
        if not isinstance(results, Sequence) or isinstance(results, str) or len(results) != len(jobs):
            raise InvalidOption(
                f"A batch handler returns None, or a list with a result for each of its {len(jobs)} jobs, "
                f"not {returned!r:.80}."
            )
        return [
            job.outcome or (job.failed(result) if isinstance(result, Exception) else _completed(job, result))
            for job, result in zip(jobs, results, strict=True)
        ]


def _completed(job: BaseHeldJob, result: Any) -> Outcome:
    try:
        return job.completed(result)
    except Exception as error:  # the work is done, and doing it again would end the same way
        return job.failed(error, retry=False)
