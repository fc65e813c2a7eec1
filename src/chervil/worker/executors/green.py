"""The gevent and eventlet pools: a child whose threads are green, and so can be stopped one by one."""

from __future__ import annotations

import selectors
import threading
from importlib import import_module
from typing import Any

from greenlet import getcurrent

from chervil.exceptions import ImproperlyConfigured
from chervil.store.records import ClaimedJob, Outcome
from chervil.worker.channel import Stop
from chervil.worker.executors import Lease
from chervil.worker.executors.child import Child
from chervil.worker.runner import Interruption
from chervil.worker.time_limits import exceeded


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
        self._stopped: dict[Lease, Stop] = {}
        threading.Thread(target=self._read_stops, daemon=True).start()
        super().serve()

    def _run_on_thread(self, job: ClaimedJob) -> Outcome:
        lease = job.id, job.token
        self._running[lease] = getcurrent()
        try:
            return self._runner.run(job, lambda seconds: self._library.Timeout(seconds, exceeded(seconds)))
        except Interruption:
            del self._running[lease]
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
