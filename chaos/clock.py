"""The clock that Chervil reads in one process, which a fault can step, and the true one, for the ledger."""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

VARIABLE = "CHAOS_CLOCK"
STEP = 3_600  # far longer than any job's life, so that a time which was read during a step shows it

now = time.time


class Clock:
    """A file of one signed byte: the steps by which the clocks of its followers are ahead."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_bytes(b"\0")

    @contextmanager
    def stepped(self, steps: int) -> Iterator[None]:
        with self.path.open("r+b", buffering=0) as file:
            file.write(steps.to_bytes(signed=True))
            try:
                yield
            finally:
                file.seek(0)
                file.write(b"\0")


def follow(path: str) -> None:
    """Replaces `time.time` and `time.time_ns`, in this process and in those that it forks."""
    with open(path, "rb") as file:
        steps = memoryview(mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)).cast("b")
    true_ns = time.time_ns
    time.time = lambda: now() + steps[0] * STEP
    time.time_ns = lambda: true_ns() + steps[0] * STEP * 10**9
