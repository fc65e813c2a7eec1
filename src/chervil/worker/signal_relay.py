"""Sends the supervisor's signals from a process of their own, since receivers are user code."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from chervil import signals
from chervil.app import failure_signals
from chervil.app.failure_signals import Node
from chervil.store.records import ClaimedJob
from chervil.worker.config import WorkerConfig
from chervil.worker.forkserver import AppCarrier, ForkServer
from chervil.worker.runner import Runner

log = logging.getLogger("chervil.worker")

FAREWELL_SECONDS = 10.0
_MOST_WAITING = 1_000  # tidings behind a receiver that is stuck; each may hold a payload

_MISHAP = "mishap"
SignalMessage = tuple[str, dict[str, Any]]


class _HeraldProgram(AppCarrier):
    def __call__(self, slots: int, descriptors: Sequence[int]) -> None:
        node, tidings = self._config.node(self.load()), Connection(descriptors[0], writable=False)
        runner = Runner(node.app, node.hostname)
        with suppress(EOFError):
            while True:
                name, named = tidings.recv()
                if name == _MISHAP:
                    runner.announce(**named)
                else:
                    getattr(signals, name).send(node.hostname if "sig" in named else node, **named)


class SignalRelay:
    """No method but `close` blocks. With no receivers there is no process.

    Make it after the crew's nursery, and before the supervisor has any thread.
    """

    def __init__(self, node: Node, app_name: str, config: WorkerConfig) -> None:
        # What a receiver of worker_ready sets up, one of worker_shutdown takes down: they share a process.
        self.tells_shutdown = bool(signals.worker_ready.receivers)
        beats = self.tells_shutdown or signals.heartbeat_sent.receivers
        self._beat_interval = config.heartbeat_interval if beats else None
        self.is_beating = self._beat_interval is not None
        self._beat_at = 0.0
        self._tidings: SimpleQueue[SignalMessage | None] = SimpleQueue()
        self._forkserver: ForkServer | None = None
        self._courier = threading.Thread(target=self._deliver, name="chervil-herald", daemon=True)
        self._started = self._ended = 0
        if beats or signals.worker_shutting_down.receivers or failure_signals.is_heard(node.app):
            self._forkserver = ForkServer(config.start_method, _HeraldProgram(node.app, app_name, config))

    def start(self) -> None:
        if self._forkserver:
            self._courier.start()

    def tell(self, signal: signals.Signal, **named: Any) -> None:
        """Safe in a signal handler."""
        if self._forkserver and (signal.receivers or self.tells_shutdown):
            self._tidings.put((str(signal.name), named))

    def tell_mishap(self, job: ClaimedJob, error: BaseException) -> None:
        if self._tidings.qsize() >= _MOST_WAITING:
            log.error("A signal's receiver is stuck, so none hears that %s[%s] has ended.", job.name, job.id)
        elif self._forkserver:
            self._tidings.put((_MISHAP, {"job": job, "error": error}))

    def beat(self, now: float) -> None:
        if self._beat_interval and now >= self._beat_at and self._tidings.empty():
            self._beat_at = now + self._beat_interval
            self.tell(signals.heartbeat_sent)

    def close(self) -> None:
        if self._forkserver is None:
            return
        if self._courier.is_alive():
            if self.tells_shutdown:
                self.tell(signals.worker_shutdown)
            self._tidings.put(None)
            self._courier.join(FAREWELL_SECONDS)
        self._forkserver.close()

    def _deliver(self) -> None:
        pipe = None
        while tiding := self._tidings.get():
            pipe = pipe or self._start_process()
            try:
                pipe.send(tiding)
            except OSError:
                log.error("The process that runs signal receivers died. Starting another.")
                time.sleep(0.1)
                pipe = None
                self._tidings.put(tiding)
        if pipe:
            pipe.close()
            self._wait_for_process()

    def _start_process(self) -> Connection:
        assert self._forkserver is not None
        theirs, ours = os.pipe()
        self._started += 1
        self._forkserver.start_child(-self._started, 1, [theirs])
        return Connection(ours, readable=False)

    def _wait_for_process(self) -> None:
        assert self._forkserver is not None
        with suppress(OSError):  # `close` has stopped waiting
            while self._ended < self._started and (news := self._forkserver.read_news()):
                self._ended += sum(each.has_exited for each in news)
