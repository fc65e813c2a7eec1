"""A worker inside the program that made it, with no child processes."""

from __future__ import annotations

import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from chervil.client.sync_async import Awaited, Blocking, Flavoured, operation
from chervil.exceptions import InvalidOption
from chervil.queues.handlers import BATCH_WAIT_SECONDS, Handler
from chervil.queues.pump import Pump
from chervil.queues.queue import AsyncQueue, Queue
from chervil.queues.slots import LoopSlots
from chervil.utils import units

if TYPE_CHECKING:
    import asyncio

log = logging.getLogger("chervil.worker")

EventName = Literal["ready", "active", "completed", "failed", "drained", "error"]
Listener = Callable[..., Any]

# Set on a pump's thread, from which its handlers and listeners inherit it.
_inside: ContextVar[Pump | None] = ContextVar("inside", default=None)


class BaseWorker(Flavoured):
    """Calls `handler` with each job, or with a list of up to `batch_size`, `concurrency` calls at once."""

    def __init__(
        self,
        queues: Queue | AsyncQueue | Iterable[Queue | AsyncQueue],
        handler: Callable[[Any], Any],
        *,
        concurrency: int = 1,
        batch_size: int | None = None,
        batch_wait: units.Duration = BATCH_WAIT_SECONDS,
        close_timeout: units.Duration | None = 25,
        metrics_port: int | None = None,
        metrics_host: str | None = None,
    ) -> None:
        served = list(queues) if isinstance(queues, Iterable) else [queues]
        if not served or any(getattr(each, "app", 0) is not getattr(served[0], "app", 1) for each in served):
            raise InvalidOption("A worker takes one or more queues of one app, such as app.queue('emails').")
        self.app = served[0].app
        self._queues = list(dict.fromkeys(queue.name for queue in served))
        self._handler = Handler(handler, batch_size, batch_wait)
        self._concurrency = units.whole_number("concurrency", concurrency, 1, 10_000)
        self._close_timeout = (
            math.inf if close_timeout is None else units.seconds("close_timeout", close_timeout)
        )
        self._metrics_address = metrics_port, metrics_host
        self._listeners: dict[str, list[Listener]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pump: Pump | None = None
        self._stopped: Future[None] = Future()
        self._stopped.set_result(None)

    @property
    def is_running(self) -> bool:
        return not self._stopped.done()

    @property
    def metrics_port(self) -> int | None:
        """Once started, the port of /metrics, /healthz and /readyz. Asking for 0 takes any free one."""
        return self._pump.metrics_port if self._pump else None

    def on(self, event: EventName, listener: Listener | None = None) -> Any:
        """Adds a listener, also as a decorator. An outcome is told once the store has it."""
        if event not in get_args(EventName):
            raise InvalidOption(f"A worker's events are {', '.join(get_args(EventName))}, not {event!r}.")
        if listener is None:
            return lambda listener: self.on(event, listener)
        if inspect.iscoroutinefunction(listener) and not isinstance(self, Awaited):
            raise InvalidOption("Only an AsyncWorker can await a listener. Use that, or a plain function.")
        self._listeners.setdefault(event, []).append(listener)
        return listener

    @operation
    async def start(self) -> None:
        """Returns once the worker is connected, and leaves it running in the background."""
        if self.is_running:
            raise InvalidOption("This worker is running already.")
        self._loop = self._callers_loop()
        pump = self._pump = Pump(
            self.app, self._queues, self._handler, self._concurrency, self._listeners, self._tell
        )
        if isinstance(pump.slots, LoopSlots):
            pump.slots.use(self._loop)
        started: Future[None] = Future()
        self._stopped = Future()
        threading.Thread(target=self._run, args=(pump, started), name="chervil-pump", daemon=True).start()
        await self._calls.sleep(started, None)
        started.result()

    @operation
    async def stop(self) -> None:
        """Lets running jobs end for `close_timeout`, then hands them back with no attempt used.

        In the worker's own handler or listener it returns at once, since the worker may be waiting for that.
        """
        if self._pump is not None:
            self._pump.stop(self._close_timeout)
            if _inside.get() is not self._pump:
                await self._calls.sleep(self._stopped, None)

    @operation
    async def join(self) -> None:
        """Waits until the worker has been stopped."""
        await self._calls.sleep(self._stopped, None)

    def _callers_loop(self) -> asyncio.AbstractEventLoop | None:
        return None

    def _run(self, pump: Pump, started: Future[None]) -> None:
        def on_ready() -> None:
            self._tell("ready")
            started.set_result(None)

        _inside.set(pump)
        failure = None
        try:
            pump.run(on_ready, *self._metrics_address)
        except Exception as error:
            failure = error
            if started.done():
                log.exception("The worker for %s has stopped", ", ".join(self._queues))
                self._tell("error", error)
        self._stopped.set_result(None)
        if not started.done():
            started.set_exception(failure)

    def _tell(self, event: str, *arguments: Any) -> None:
        for listener in self._listeners.get(event, ()):
            if self._loop is None:
                _call(listener, *arguments)
            elif not self._loop.is_closed():
                self._loop.call_soon_threadsafe(_call, listener, *arguments)


class Worker(BaseWorker, Blocking):
    """Runs a plain handler on threads, and an `async def` on an event loop of its own."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class AsyncWorker(BaseWorker, Awaited):
    """Runs an `async def` handler, and all listeners, on the event loop that starts it."""

    def _callers_loop(self) -> asyncio.AbstractEventLoop:
        import asyncio

        return asyncio.get_running_loop()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()


_listening: set[asyncio.Task[Any]] = set()  # a loop holds its tasks only weakly


def _call(listener: Listener, *arguments: Any) -> None:
    try:
        if inspect.iscoroutine(returned := listener(*arguments)):
            import asyncio

            _listening.add(task := asyncio.create_task(returned))
            task.add_done_callback(_listening.discard)
    except Exception:
        log.exception("The listener %r raised an exception", listener)
