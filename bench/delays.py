"""Production's conditions on one machine: a disk that flushes in 2 ms, and a round trip of 1 ms.

A preload library (`delays.c`) makes the delays. Each goes where it holds up only the caller that a real
disk or network would hold up:

    PostgreSQL  both in the server, which has a process for each client. libpq sends under Python's GIL.
    Redis       the round trip in the server, which queues its replies. A client's sleep would stop its loop.
    SQLite      the flush in the clients.
"""

import atexit
import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from tests.support.servers import find_program

FLUSH_SECONDS = 0.002
ROUND_TRIP_SECONDS = 0.001


@functools.cache
def library() -> Path:
    """Builds the library, in a folder that a server's own user can read. It goes when this process exits."""
    folder = Path(tempfile.mkdtemp(prefix="chervil-delays-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    built, source = folder / "delays.so", Path(__file__).with_suffix(".c")
    flags = ["-O2", "-shared", "-fPIC", "-pthread"]
    subprocess.run([find_program("gcc"), *flags, "-o", built, source, "-ldl"], check=True)
    for path in (folder, built):
        path.chmod(0o755)
    return built


def environment(flush: float = 0.0, round_trip: float = 0.0, reply: float = 0.0) -> dict[str, str]:
    """The variables that give a new process these delays, in seconds. `reply` is a trip with no sleep."""
    return {
        "LD_PRELOAD": str(library()),
        "BENCH_FLUSH_US": str(round(flush * 1e6)),
        "BENCH_TRIP_US": str(round(round_trip * 1e6)),
        "BENCH_REPLY_US": str(round(reply * 1e6)),
    }


def for_server(store: str) -> dict[str, str]:
    """The variables for the server of "postgres", "redis" or "sqlite"."""
    if store == "redis":
        return environment(reply=ROUND_TRIP_SECONDS)
    return environment(FLUSH_SECONDS, ROUND_TRIP_SECONDS) if store == "postgres" else {}


def for_client(store: str) -> dict[str, str]:
    """The variables for a producer or a worker of that store."""
    return environment(flush=FLUSH_SECONDS) if store == "sqlite" else {}


@contextlib.contextmanager
def applied(variables: Mapping[str, str]) -> Iterator[None]:
    """Processes started within this inherit `variables`. This process itself is not slowed."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
