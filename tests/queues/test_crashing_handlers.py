"""An in-process worker whose handler takes the whole process down."""

import subprocess
import sys
import threading

from chervil import Worker
from chervil.app.outcomes import lost
from tests.support.waiting import wait_until

CRASH = """
import os, sys, time
from chervil import Chervil, Worker

def handle(job):
    time.sleep(0.05 if job.name == "poison" else 0.2)
    if job.name == "poison":
        os._exit(9)

with Worker(Chervil(store=sys.argv[1], worker_lease=1).queue("work"), handle, concurrency=4) as worker:
    worker.join()
"""


def lose_twice(queue):
    store = queue.app.client.store
    for _ in range(2):
        store.settle([lost(job) for job in store.claim([queue.name], 10, 60).jobs])


def test_a_third_crash_is_counted_only_against_its_cause(queue, store_url):
    before, poison, after = queue.add_bulk([("sound", 1), ("poison", 2), ("sound", 3)])
    lose_twice(queue)
    assert subprocess.run([sys.executable, "-c", CRASH, store_url], timeout=30, check=False).returncode == 9
    states = [queue.get_job(job.id).state for job in (before, poison, after)]
    assert states == ["completed", "active", "waiting"]


def test_a_suspect_behind_a_long_job_does_not_hold_up_the_others(one_app):
    queue, gate = one_app.queue("work"), threading.Event()
    suspect = queue.add("suspect")
    lose_twice(queue)
    queue.add("long", priority=1)
    with Worker(queue, lambda job: job.name != "long" or gate.wait(30), concurrency=3):
        wait_until(lambda: queue.get_job(suspect.id).state == "delayed")
        assert queue.add("quick").finished(timeout=20)
        gate.set()
        suspect.promote()
        assert suspect.finished(timeout=20)
