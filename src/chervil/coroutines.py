"""Runs users' coroutines from sync code, and keeps their context variables apart.

asyncio is imported on use, since it is slow to import.
"""

from __future__ import annotations

import os
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent import futures
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_HELPER_THREAD = "chervil-beside-loop"  # runs a coroutine for a loop that is blocked meanwhile
_POLL_SECONDS = 0.05  # a thread gets its soft time limit only when it runs Python


def on_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but leaves the thread's current loop as it is, even one that is running."""
    import asyncio

    if running_loop():
        with futures.ThreadPoolExecutor(1, _HELPER_THREAD) as thread:
            return thread.submit(lambda: on_new_loop(coroutine)).result()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)


# How `wait_for` runs a coroutine. A worker's child sets this, so that all share the loop of its tasks.
run: Callable[[Coroutine[Any, Any, Any]], Any] = on_new_loop
os.register_at_fork(after_in_child=lambda: globals().update(run=on_new_loop))


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Blocks until the coroutine has ended. The caller keeps the context variables that it has set."""
    context = copy_context()

    async def whole() -> Any:
        return await in_context(context, coroutine)

    try:
        return run(whole())  # type: ignore[no-any-return]
    finally:
        for variable, value in context.items():
            variable.set(value)


def running_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop that this thread is running, if any."""
    import asyncio

    return asyncio._get_running_loop()


@types.coroutine
def in_context(context: Context, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Awaits the coroutine in another context, at a small part of the cost of an asyncio task."""
    try:
        waiting_on = context.run(coroutine.send, None)
        while True:
            resume: Callable[[Any], Any]
            try:
                resume, given = coroutine.send, (yield waiting_on)
            except BaseException as error:
                resume, given = coroutine.throw, error
            waiting_on = context.run(resume, given)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class Portal:
    """Lets a thread run coroutines on an event loop that another thread runs."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._task: asyncio.Task[Any] | None = None
        self._is_cancelled = False

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Blocks until the coroutine has ended. If the wait is interrupted, the coroutine is cancelled."""
        if running_loop() is self._loop or threading.current_thread().name.startswith(_HELPER_THREAD):
            return on_new_loop(coroutine)  # the loop is waiting for this very call
        ended: futures.Future[asyncio.Task[T]] = futures.Future()
        self._loop.call_soon_threadsafe(self._start, coroutine, ended)
        try:
            while not ended.done():
                futures.wait([ended], _POLL_SECONDS)
        except BaseException:
            self._loop.call_soon_threadsafe(self._cancel)
            raise
        return ended.result().result()

    async def serve(self, function: Callable[[], T]) -> T:
        """Awaits a function that uses `call`, on a new thread. A cancellation goes to its coroutines."""
        import asyncio

        thread = futures.ThreadPoolExecutor(1)  # not the loop's few, which the coroutines may need
        ended = self._loop.run_in_executor(thread, copy_context().run, function)
        thread.shutdown(wait=False)
        try:
            return await asyncio.shield(ended)
        except asyncio.CancelledError:
            self._cancel()
            return await ended

    def _start(self, coroutine: Coroutine[Any, Any, T], ended: futures.Future[asyncio.Task[T]]) -> None:
        self._task = self._loop.create_task(coroutine)
        self._task.add_done_callback(ended.set_result)
        if self._is_cancelled:
            self._task.cancel()

    def _cancel(self) -> None:
        self._is_cancelled = True
        if self._task:
            self._task.cancel()
