"""The methods with which a running task stores its steps, and gives up its slot to wait."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar, overload

from chervil.app.journal import Journal, MemoryLog, StoredLog
from chervil.app.request import Request, current_request, running, running_request
from chervil.client.limits import read_uses, unknown_limit
from chervil.client.options import needs_store
from chervil.client.sync_async import AWAITED, BLOCKING, Calls, drive
from chervil.exceptions import InvalidOption, Snooze
from chervil.store.records import ClaimedJob, SourceKind, uses_in
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil

P = ParamSpec("P")
T = TypeVar("T")

_opening = threading.Lock()  # of a journal, since a task's threads may take their first steps together


class DurableMethods:
    """A base of `Task`. Each method acts on the job that is running, also from a task called directly."""

    app: Chervil

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls the function, and stores its value. When the job runs again, it gets that value instead.

            plan = self.step("plan", call_model, prompt)

        The value is returned as it was stored, converted by the function's return annotation. A step that
        raises stores nothing. A repeated name is numbered. Raises `LeaseLost` if the job was handed on.
        The value is signed and encrypted as a result is, but the name is not encrypted.
        """
        value: T = drive(self._journal("step").step(BLOCKING, name, function, args, kwargs))
        return value

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def astep(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Like `step`, in an `async def` task. A function that is not `async def` is called on a thread."""
        return await self._journal("astep").step(AWAITED, name, function, args, kwargs)

    def sleep(self, name: str, duration: units.Duration) -> None:
        """Parks the job for this long. It holds no slot meanwhile, and then starts again from the top."""
        drive(self._journal("sleep").sleep(BLOCKING, name, duration))

    async def asleep(self, name: str, duration: units.Duration) -> None:
        """Like `sleep`, in an `async def` task. Steps in flight are stored before the job parks."""
        await self._journal("asleep").sleep(AWAITED, name, duration)

    def wait_for(self, name: str, timeout: units.Duration | None = None) -> Any:
        """Returns the value of the next signal of this name. Until there is one, the job is parked.

            answer = self.wait_for("approval", timeout=timedelta(days=7))

        Raises `WaitTimeout` if none has come after `timeout`.
        """
        return drive(self._journal("wait_for").wait_for(BLOCKING, name, timeout))

    async def await_for(self, name: str, timeout: units.Duration | None = None) -> Any:
        """Like `wait_for`, in an `async def` task. Steps in flight are stored before the job parks."""
        return await self._journal("await_for").wait_for(AWAITED, name, timeout)

    def snooze(self, delay: units.Duration, *, pause: str | Sequence[str] = ()) -> NoReturn:
        """Ends this attempt by raising `Snooze`, and runs the job again after `delay`. No retry is used.

            raise self.snooze(int(response.headers["Retry-After"]), pause="tokens")

        `pause` names limits: no job that uses one of them starts until `delay` is over.
        """
        if (request := running_request()) is None:
            raise InvalidOption("The task was called directly, so it has no job to snooze. Use apply().")
        request.parked = snooze = snooze_for(self.app, request.job, delay, pause)
        raise snooze

    def _journal(self, method: str) -> Journal:
        if request := running_request():
            return request.journal or self._open_journal(request, method)
        if current_request.get() is None and any(each.definition is self for each in [*running.values()]):
            raise InvalidOption(
                f"{method} cannot tell which job this thread works for. "
                "Start the thread with contextvars.copy_context().run, or use astep."
            )
        if not method.endswith("step"):
            raise InvalidOption("The task was called directly, so it has no job to park. Use apply().")
        conf = self.app.conf
        return Journal(conf, MemoryLog(conf), ClaimedJob("", 0, "", "", b""), Request(""))

    def _open_journal(self, request: Request, method: str) -> Journal:
        app = self.app
        with _opening:
            if request.journal is None and request.eager_log:
                job, log = request.eager_log
                request.journal = Journal(app.conf, log, job, request)
            elif request.journal is None:
                if request.job is None or request.job.source != SourceKind.STORE:
                    raise needs_store(method)
                request.journal = Journal(app.conf, StoredLog(app.client, request.job), request.job, request)
            return request.journal

    async def _is_replaying(self, calls: Calls, request: Request) -> bool:
        job = request.eager_log[0] if request.eager_log else request.job
        return bool(job and job.has_log and await self._open_journal(request, "").is_replaying(calls))


def snooze_for(app: Chervil, job: ClaimedJob | None, delay: units.Duration, pause: object) -> Snooze:
    snooze = Snooze(units.delay("delay", delay))
    snooze.pauses = tuple(read_uses(pause or ()))
    if snooze.pauses and job is not None:
        if job.source != SourceKind.STORE:
            raise needs_store("pause")
        for name in set(snooze.pauses).difference(uses_in(job.links.tags if job.links else ())):
            if not app.client.store.limits("named", name):
                raise unknown_limit(name)
    return snooze
