"""The gevent and eventlet pools: a child whose threads are green, and so can be stopped one by one."""

from __future__ import annotations

import selectors
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

from greenlet import getcurrent

from chervil.exceptions import ImproperlyConfigured
from chervil.store.records import ClaimedJob, Outcome
from chervil.worker.channel import Lease
from chervil.worker.executors.child import Child
from chervil.worker.runner import Interruption
from chervil.worker.time_limits import TimeLimit, exceeded

Verdict = Callable[[ClaimedJob], Outcome]


def patch(pool: str) -> None:
    """Before the app is imported. eventlet's `os.read` would wait where the channel must not."""
    if pool == "gevent":
        import_module("gevent.monkey").patch_all()
    else:
        import_module("eventlet").monkey_patch(os=False)


class GreenChild(Child):
    def serve(self) -> None:
        pool = self._config.pool
        self._library = import_module(pool)
        queues = import_module(f"{pool}.queue")
        self._free_slots, self._for_threads = queues.Queue(), queues.Queue()
        self._running: dict[Lease, Any] = {}
        self._stopped: dict[Lease, Verdict] = {}
        self._allowances: dict[Lease, TimeLimit] = {}
        self._reporter.beat_listeners.append(self._beat)
        threading.Thread(target=self._obey_stops, daemon=True).start()
        super().serve()

    def _run_on_thread(self, job: ClaimedJob) -> Outcome:
        lease, clock = (job.id, job.token), None
        if allowance := self._catalog.allowance(job, time.monotonic()):
            self._allowances[lease] = allowance
            clock = self._library.spawn(self._keep_time, lease, allowance)
        self._running[lease] = getcurrent()
        try:
            return self._runner.run(job, lambda seconds: self._library.Timeout(seconds, exceeded(seconds)))
        except Interruption:
            del self._running[lease]
            return self._stopped[lease](job)
        finally:
            for table in (self._running, self._stopped, self._allowances):
                table.pop(lease, None)
            if clock is not None:
                clock.kill()

    def _start_coroutine(self, job: ClaimedJob) -> None:
        """asyncio would take every green thread for its own."""
        error = ImproperlyConfigured(
            f"The {self._config.pool} pool runs no `async def`. Use a prefork worker."
        )
        self._finish(self._runner.outcomes.failed(job, error), 0.0)

    def _beat(self, job: ClaimedJob) -> None:
        if allowance := self._allowances.get((job.id, job.token)):
            allowance.beat(time.monotonic())

    def _keep_time(self, lease: Lease, allowance: TimeLimit) -> None:
        while (left := allowance.ends_at - time.monotonic()) > 0:
            self._library.sleep(left)
        error = allowance.error()
        self._stop(lease, lambda job: self._runner.outcomes.attempt_failed(job, error))

    def _obey_stops(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._channel.stop_pipe, selectors.EVENT_READ)
            while True:
                selector.select()
                self._library.sleep(0)  # a job that was just handed to its thread starts first
                for lease in self._channel.read_stops():
                    self._stop(lease, self._runner.outcomes.cancelled)

    def _stop(self, lease: Lease, verdict: Verdict) -> None:
        def interrupt() -> None:
            """In the hub, so that nothing runs between the look and the throw."""
            if lease in self._running and lease not in self._stopped:
                self._stopped[lease] = verdict
                self._running[lease].throw(Interruption())

        if self._config.pool == "gevent":
            self._library.get_hub().loop.run_callback(interrupt)
        else:
            import_module("eventlet.hubs").get_hub().schedule_call_global(0, interrupt)
