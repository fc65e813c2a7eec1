"""What metrics and an open dashboard cost a worker."""

import os
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

from bench.races import RATE, Entry, Reading, run_all, steady_rate
from bench.trial import STALL, Trial, TrialFailed
from tests.support.servers import HOST, free_port

JOBS = 300_000
PAIRS = 3
REFRESH_SECONDS = 2  # more often than the overview refreshes or Prometheus scrapes, since a drain is short


def cost(entry: Entry) -> Iterator[Reading]:
    """Plain and watched drains take turns, so that a machine that drifts affects both alike."""
    pairs = [(_plain(entry), _watched(entry)) for _ in range(PAIRS)]
    plain, watched = map(statistics.median, zip(*pairs, strict=True))
    yield Reading(plain, RATE, "plain")
    yield Reading(watched, RATE, "watched")
    yield Reading(100 * watched / plain, "% of plain", "watched, share")


def _plain(entry: Entry) -> float:
    with entry.trial() as trial:
        trial.fill(JOBS)
        return steady_rate(run_all(trial), trial.sent)


def _watched(entry: Entry) -> float:
    with entry.trial() as trial:
        trial.fill(JOBS)
        with _watching(trial) as metrics_port:
            trial.start_workers("--metrics-port", str(metrics_port))
            progress = trial.watch_until(trial.sent)
        trial.check_executed()
    return steady_rate(progress, trial.sent)


@contextmanager
def _watching(trial: Trial) -> Iterator[int]:
    dashboard, metrics, token, stop = free_port(), free_port(), os.urandom(16).hex(), threading.Event()
    command = [sys.executable, "-m", "chervil", "--store", trial.url, "dashboard", "--port", str(dashboard)]
    trial.start_beside(["env", f"CHERVIL_TOKEN={token}", *command, "--create"])
    _get(dashboard, "/metrics", token)
    _get(dashboard, "/", token)

    def look() -> None:
        while True:
            _get(metrics, "/metrics")
            _get(dashboard, "/", token)
            if stop.wait(REFRESH_SECONDS):
                return

    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(look)
        try:
            yield metrics
        finally:
            stop.set()
        looking.result()


def _get(port: int, path: str, token: str = "") -> None:
    """Waits for a server that is still starting."""
    deadline = time.monotonic() + STALL
    while time.monotonic() < deadline:
        with closing(HTTPConnection(HOST, port, timeout=STALL)) as link, suppress(ConnectionRefusedError):
            link.request("GET", path, headers={"Authorization": f"Bearer {token}"})
            response = link.getresponse()
            if not response.read() or response.status != 200:
                raise TrialFailed(f"{path} answered {response.status}")
            return
        time.sleep(0.05)
    raise TrialFailed(f"nothing answered {path}")
