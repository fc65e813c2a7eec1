"""An enqueue from a signal handler or a `__del__`, in the middle of another."""

import subprocess
import sys

import pytest

_PROGRAM = """
import gc, itertools, os, signal, sys
from chervil import Chervil

app = Chervil("shop", store=sys.argv[1])
numbers, inner, outer = itertools.count(), [], []

@app.task
def work(number): ...

def enqueue(*_):
    inner.append(work.delay(next(numbers)).id)

def on_alarm(*_):
    enqueue()
    if len(inner) < 20:
        signal.setitimer(signal.ITIMER_REAL, 0.0007)

class Cycle:
    def __init__(self):
        self.me = self
    __del__ = enqueue

enqueue()
gc.freeze()
gc.set_threshold(40, 1, 1)
if sys.argv[2] == "signal":
    signal.signal(signal.SIGALRM, on_alarm)
    on_alarm()
while len(inner) < 20:
    if sys.argv[2] == "del":
        Cycle()
    outer += [work.delay(0).id for _ in range(3)]
    outer += work.delay_many([(n,) for n in range(50)]).ids
    list(itertools.islice(app.jobs(), 50))
gc.collect()
assert sorted(job.id for job in app.jobs()) == sorted(inner + outer)
"""


@pytest.mark.parametrize("interruption", ["signal", "del"])
def test_every_job_is_stored_once(store_url, interruption):
    command = [sys.executable, "-c", _PROGRAM, store_url, interruption]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=40, check=False)
    assert (ran.returncode, ran.stderr) == (0, "")
