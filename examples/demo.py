"""Starts a worker on SQLite, has it count primes, and stops it. Run it with `make demo`."""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.progress import track

from chervil import Chervil

JOBS = 20_000
NUMBERS_A_JOB = 25

app = Chervil("demo")


@app.task
def count_primes(start: int, stop: int) -> int:
    return sum(n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(start, stop))


def main() -> None:
    starts = range(0, JOBS * NUMBERS_A_JOB, NUMBERS_A_JOB)
    began = time.monotonic()
    results = count_primes.delay_many((start, start + NUMBERS_A_JOB) for start in starts)
    primes = sum(result.get(timeout=60) for result in track(results, f"Running {JOBS:,} jobs"))
    print(f"There are {primes:,} primes below {starts.stop:,}. That took {time.monotonic() - began:.1f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, app:
        os.environ["CHERVIL_STORE_URL"] = f"sqlite:///{folder}/demo.db"
        command = [sys.executable, "-m", "chervil", "-A", "demo", "worker"]
        with subprocess.Popen(command, cwd=Path(__file__).parent) as worker:
            try:
                main()
            finally:
                worker.terminate()
