"""Where tracers and error reporters watch jobs. With none installed, running a job never comes here."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from chervil.signals import Signal
from chervil.store.records import ClaimedJob

if TYPE_CHECKING:
    from chervil.client.plan import Plan

log = logging.getLogger("chervil")
# Its lines repeat what observers are told, so an error reporter can ignore it.
failure_log = logging.getLogger("chervil.worker.failures")


class Observer:
    """An exception from one of these is logged, and does the job no harm."""

    def running(self, job: ClaimedJob) -> AbstractContextManager[object]:
        """Entered around each attempt, on its thread or in its coroutine."""
        return nullcontext()

    def failed(self, job: ClaimedJob, error: BaseException, will_retry: bool) -> None:
        """Called outside `running` too: by the supervisor, for a time limit or a lost child."""


observers: list[Observer] = []

# Sent before and after each call of a queue's handler, on its thread, with `call` and `is_start`.
handler_edge = Signal("handler_edge")

# Gives the stored options of a job that is about to be built, with a trace's context added.
stamp: Callable[[Plan, str], bytes] | None = None


def tell_failure(job: ClaimedJob, error: BaseException, will_retry: bool) -> None:
    for observer in observers:
        with _harmless(observer):
            observer.failed(job, error, will_retry)


def observe(runner: Any) -> None:
    """Has the observers watch `run` and `arun`, which take a claimed job or a list of held ones."""
    if not observers:
        return
    run, arun = runner.run, runner.arun

    def run_observed(work: Any, *more: Any) -> Any:
        with _running(work):
            return run(work, *more)

    async def arun_observed(work: Any) -> Any:
        with _running(work):
            return await arun(work)

    runner.run, runner.arun = run_observed, arun_observed


def _running(work: ClaimedJob | Sequence[Any]) -> ExitStack:
    stack = ExitStack()
    for job in [work] if isinstance(work, ClaimedJob) else [held.claim for held in work]:
        for observer in observers:
            with _harmless(observer):
                manager = observer.running(job)
                manager.__enter__()
                stack.callback(_leave, observer, manager)
    return stack


def _leave(observer: Observer, manager: AbstractContextManager[object]) -> None:
    with _harmless(observer):
        manager.__exit__(None, None, None)


@contextmanager
def _harmless(observer: Observer) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("%s raised an exception", type(observer).__name__)
