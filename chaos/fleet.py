"""A store, four workers, and a proxy for each of its clients."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from chaos import checks, ledger
from chaos.app import QUEUES, WORKER_VARIABLE
from tests.support.project import WorkerProcess
from tests.support.proxy import Proxy
from tests.support.servers import PostgresServer, RedisServer, Server
from tests.support.waiting import wait_until

SERVERS: dict[str, Callable[[], Server] | None] = {
    "sqlite": None,
    "redis": lambda: RedisServer("--appendonly", "yes", "--appendfsync", "always"),
    "postgres": PostgresServer,
}
POOLS = ("--processes 2", "--processes 2", "-P threads -c 8", "--processes 1")
STOP_SECONDS = 90

_worker_numbers = itertools.count(1)


class Seat:
    """The place of one worker. Each process that takes it has a new number."""

    def __init__(self, folder: Path, store_url: str, pool: str) -> None:
        self.lock = threading.Lock()  # held by the fault that is at work on it
        self.number = 0
        self.worker: WorkerProcess | None = None
        self._folder = folder
        self._store_url = store_url
        self._flags = ["-Q", ",".join(QUEUES), *pool.split()]

    def start(self) -> None:
        self.number = next(_worker_numbers)
        self.worker = WorkerProcess(
            [sys.executable, "-m", "chervil", "-A", "chaos.app", "worker", *self._flags],
            self._folder / f"worker-{self.number}.log",
            os.environ | {"CHERVIL_STORE_URL": self._store_url, WORKER_VARIABLE: str(self.number)},
        )

    def wait_until_ready(self) -> None:
        """Starts the worker again if it exits, as one does that meets an outage at its start."""
        for _ in range(5):
            wait_until(lambda: " ready." in self.worker.log or not self.worker.is_alive, STOP_SECONDS)
            if " ready." in self.worker.log:
                return
            log = self.worker.log
            self.start()
        raise RuntimeError(f"A worker would not start:\n{log}")

    def replace(self) -> None:
        self.start()
        self.wait_until_ready()

    def revive(self) -> None:
        if not self.worker.is_alive:
            self._complain(f"exited unasked, with {self.worker.wait()}")
            self.replace()

    def stop(self) -> None:
        self.worker.signal(signal.SIGTERM)
        try:
            if status := self.worker.wait(STOP_SECONDS):
                self._complain(f"answered SIGTERM with the exit status {status}")
        except subprocess.TimeoutExpired:
            self._complain("did not stop on SIGTERM")
            self.worker.kill()

    def close(self) -> None:
        if self.worker:
            self.worker.kill()

    def _complain(self, text: str) -> None:
        ledger.write(ledger.Incident(checks.PROCESSES, f"Worker {self.number} {text}."))


class Fleet:
    """All of it lasts until `stack` is closed."""

    def __init__(self, store: str, folder: Path, stack: ExitStack) -> None:
        self.store_lock = threading.Lock()  # held by the fault that is at work on the store
        self.file = folder / "store.db"
        self.server = stack.enter_context(make()) if (make := SERVERS[store]) else None
        self.url = self.server.url if self.server else f"sqlite:///{self.file}"
        self.proxies: list[Proxy] = []  # one for each seat, then the producers'
        self.seats = [Seat(folder, self._new_route(stack), pool) for pool in POOLS]
        self.producers_url = self._new_route(stack)
        for seat in self.seats:
            stack.callback(seat.close)
            seat.start()
        for seat in self.seats:
            seat.wait_until_ready()

    def _new_route(self, stack: ExitStack) -> str:
        if self.server is None:
            return self.url
        self.proxies.append(stack.enter_context(Proxy(self.server.port)))
        return self.proxies[-1].url_for(self.url)
