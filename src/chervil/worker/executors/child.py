"""The life of a child: start-up hooks, then one ticket and one job after another."""

from __future__ import annotations

import logging
import os
import selectors
import signal
import threading
import time
from _signal import getsignal  # type: ignore[import-not-found]
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from importlib import import_module
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from chervil import coroutines, signals
from chervil.app.outcomes import released
from chervil.app.request import running, running_request
from chervil.exceptions import ImproperlyConfigured
from chervil.store.records import ClaimedJob, Outcome, OutcomeKind
from chervil.worker import time_limits
from chervil.worker.catalog import Catalog
from chervil.worker.channel import TERMINATION_NOTICE, ChildEnd, Orders, Stop
from chervil.worker.config import WorkerConfig
from chervil.worker.events import TaskEvents
from chervil.worker.executors import AUDIT_SECONDS, Lease
from chervil.worker.forkserver import AppCarrier, exiting_on_failure
from chervil.worker.logs import redirect_output
from chervil.worker.runner import Interruption, Runner
from chervil.worker.stack_requests import answer_requests
from chervil.worker.time_limits import exceeded

if TYPE_CHECKING:
    import asyncio

    from chervil.app import Chervil
    from chervil.worker.executors.coroutines import Coroutines

log = logging.getLogger("chervil.worker")

_SIGALRM = int(signal.SIGALRM)


class ChildProgram(AppCarrier):
    def __init__(self, app: Chervil, app_name: str, config: WorkerConfig, catalog: Catalog) -> None:
        super().__init__(app, app_name, config)
        self._catalog = catalog

    def __call__(self, slots: int, descriptors: Sequence[int]) -> None:
        kind, config = Child, self._config
        with exiting_on_failure():
            if config.is_green:
                _monkey_patch(config.pool)
                kind = GreenChild
            app = self.load()
            if config.is_green:  # in Celery such a pool's tasks see what these receivers have set up
                signals.worker_init.send_or_raise(config.node(app))
            redirect_output(app.conf)
            child = kind(app, config, self._catalog, ChildEnd(descriptors), slots)
        child.serve()


class Child:
    """Runs sync jobs on its main thread, or on threads in that pool, and coroutines on an event loop."""

    def __init__(
        self, app: Chervil, config: WorkerConfig, catalog: Catalog, channel: ChildEnd, slots: int
    ) -> None:
        self._runner = Runner(app, config.name, upcoming=channel.upcoming)
        self._app = app
        self._task_events = TaskEvents(app)
        self._accounts = self._task_events.accounts
        self._orders = Orders()
        channel.on_orders = self._apply_orders
        self._is_terminated = False
        self._loop_lock = threading.Lock()
        self._usual_sigterm = getsignal(signal.SIGTERM)
        signal.signal(TERMINATION_NOTICE, self._hear_termination)
        signal.signal(signal.SIGUSR1, _interrupt)
        if signal.getsignal(signal.SIGALRM) is signal.SIG_DFL:
            signal.signal(signal.SIGALRM, _ignore_alarm)
        coroutines.run = self._wait_for
        self._published = app.client.published
        self._reporter = app.client.reporter
        self._reporter.beat_listeners.append(channel.beat)
        self._catalog = catalog
        self._channel = channel
        self._slots = slots
        self._config = config
        self._has_threads = config.has_threads
        # A queue is the fastest semaphore that Python has.
        self._free_slots: SimpleQueue[None] = SimpleQueue()
        self._for_threads: SimpleQueue[ClaimedJob] = SimpleQueue()
        self._is_fork = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_fork", True))

    def serve(self) -> None:
        answer_requests(self._channel.stack_socket, self._green_threads)
        lifespan = ExitStack()
        with exiting_on_failure():
            signals.worker_process_init.send_or_raise(None)
            lifespan.enter_context(self._app._lifespan.entered(self._event_loop, partial(os._exit, 1)))
        for _ in range(self._slots):
            self._free_slots.put(None)
            if self._has_threads:
                threading.Thread(target=self._serve_on_thread, daemon=True).start()
        self._dispatch()
        try:
            lifespan.close()
        except Exception:
            log.exception("The lifespan failed as it ended.")
        signals.worker_process_shutdown.send(None)

    def _dispatch(self) -> None:
        channel, is_coroutine = self._channel, self._catalog.is_coroutine
        has_own_timer = any(signal.getitimer(signal.ITIMER_REAL))  # from start-up, as a profiler's is
        while True:
            self._free_slots.get()
            job = channel.next_job()
            if job is None:
                return
            started = time.monotonic()
            if started > channel.batch.start_by:
                self._finish(released(job), 0.0)
            elif is_coroutine(job):
                self._start_coroutine(job)
            elif self._has_threads:
                self._for_threads.put(job)
            else:
                outcome = self._runner.run(job, time_limits.on_main_thread)
                # This test is in C, and costs a tenth of the system call.
                if getsignal(_SIGALRM) is not _ignore_alarm and not has_own_timer:
                    signal.alarm(0)
                if self._is_terminated:
                    self._is_terminated, outcome = False, self._runner.outcomes.cancelled(job)
                self._finish(outcome, time.monotonic() - started)

    def _green_threads(self) -> list[Any]:
        return []

    def _apply_orders(self, orders: Orders) -> None:
        """Applies the changes that commands have made, which reach a child with its jobs."""
        if orders != self._orders:
            self._orders = orders
            self._task_events.switch(orders.wants_accounts)
            for name, seconds in orders.soft_limits.items():
                self._app.tasks[name].soft_time_limit = seconds
                self._runner.forget_options()

    def _serve_on_thread(self) -> None:
        while True:
            job = self._for_threads.get()
            started = time.monotonic()
            self._finish(self._run_on_thread(job), time.monotonic() - started)
            self._channel.notify_unless_watched()

    def _run_on_thread(self, job: ClaimedJob) -> Outcome:
        return self._runner.run(job, time_limits.on_any_thread)

    def _start_coroutine(self, job: ClaimedJob) -> None:
        self._coroutines.start(job)

    def _finish(self, outcome: Outcome, seconds: float) -> None:
        if self._is_fork:  # made by the task: it has our pipes, but must neither report nor take jobs
            os._exit(outcome.kind != OutcomeKind.COMPLETE)
        outcome.seconds = seconds
        if self._published.counts:
            outcome.sent = self._published.take()
        if self._accounts:
            outcome.account = self._accounts.pop(outcome.id, outcome.account)
        self._channel.report(outcome, seconds)
        self._free_slots.put(None)

    @cached_property
    def _coroutines(self) -> Coroutines:
        from chervil.worker.executors.coroutines import Coroutines  # asyncio is slow to import

        return Coroutines(self._app, self._runner, self._channel, self._finish)

    def _wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Runs an `async def` hook or receiver for sync code, on the loop that has the child's clients."""
        return coroutines.Portal(self._event_loop()).call(coroutine)

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        with self._loop_lock:
            return self._coroutines.loop

    def _hear_termination(self, *_: object) -> None:
        """Calls the task's handler for SIGTERM. However the task then ends, its job is cancelled."""
        handler = getsignal(signal.SIGTERM)
        has_handler = callable(handler) and handler is not self._usual_sigterm and _is_in_task()
        self._channel.answer_termination(has_handler)
        if has_handler:
            self._is_terminated = True
            signal.raise_signal(signal.SIGTERM)


def _is_in_task() -> bool:
    request = running_request()
    return request is not None and request.id in running


def _ignore_alarm(*_: object) -> None:
    """By default the signal would end the child, and with it a job that may not have set the alarm."""
    log.warning("A task set an alarm and no handler for SIGALRM, so the alarm is ignored. Use time_limit.")


def _interrupt(*_: object) -> None:
    """As in Celery, this signal is a soft time limit on demand."""
    if _is_in_task():
        raise time_limits.soft_error("The task was revoked with SIGUSR1.")


def _monkey_patch(pool: str) -> None:
    """Before the app is imported. eventlet's `os.read` would wait where the channel must not."""
    if pool == "gevent":
        import_module("gevent.monkey").patch_all()
    else:
        import_module("eventlet").monkey_patch(os=False)


class GreenChild(Child):
    """A child of the gevent or eventlet pool. Its threads are green, and so can be stopped one by one."""

    def serve(self) -> None:
        pool = self._config.pool
        self._library = import_module(pool)
        queues = import_module(f"{pool}.queue")
        self._free_slots, self._for_threads = queues.Queue(), queues.Queue()
        self._running: dict[Lease, Any] = {}
        self._stopped: dict[Lease, Stop] = {}
        threading.Thread(target=self._read_stops, daemon=True).start()
        super().serve()

    def _green_threads(self) -> list[Any]:
        return list(self._running.values())

    def _run_on_thread(self, job: ClaimedJob) -> Outcome:
        lease, started = (job.id, job.token), time.monotonic()
        self._running[lease] = self._library.getcurrent()
        try:
            return self._runner.run(job, lambda seconds: self._library.Timeout(seconds, exceeded(seconds)))
        except Interruption:
            del self._running[lease]
            while time_limits.subprocesses_since(started):  # the supervisor then kills this child's family
                self._library.sleep(AUDIT_SECONDS)
            return self._stopped[lease].outcome(self._runner.outcomes, job)
        finally:
            self._running.pop(lease, None)
            self._stopped.pop(lease, None)

    def _start_coroutine(self, job: ClaimedJob) -> None:
        """asyncio would take every green thread for its own."""
        error = ImproperlyConfigured(
            f"The {self._config.pool} pool runs no `async def`. Use a prefork worker."
        )
        self._finish(self._runner.outcomes.failed(job, error), 0.0)

    def _wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """On a real thread, for the same reason."""
        if self._config.pool == "gevent":
            return self._library.get_hub().threadpool.apply(coroutines.on_new_loop, [coroutine])
        return import_module("eventlet.tpool").execute(coroutines.on_new_loop, coroutine)

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        raise ImproperlyConfigured(
            f"The {self._config.pool} pool runs no async lifespan. Use a sync one, or a prefork worker."
        )

    def _read_stops(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._channel.stop_pipe, selectors.EVENT_READ)
            while True:
                selector.select()
                self._library.sleep(0)  # a job that was just handed to its thread starts first
                for stop in self._channel.read_stops():
                    self._stop(stop)

    def _stop(self, stop: Stop) -> None:
        lease = stop.lease

        def interrupt() -> None:
            """In the hub, so that nothing runs between the look and the throw."""
            if lease in self._running and lease not in self._stopped:
                self._stopped[lease] = stop
                self._running[lease].throw(Interruption())

        if self._config.pool == "gevent":
            self._library.get_hub().loop.run_callback(interrupt)
        else:
            import_module("eventlet.hubs").get_hub().schedule_call_global(0, interrupt)
