"""Leases last while the program's own code holds the GIL, and only while the program runs."""

import ctypes
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from chervil import Chervil, Worker
from chervil.store.records import State
from tests.support.project import ROOT, is_gone
from tests.support.stores import job, record, start, wait_past
from tests.support.waiting import wait_until

LEASE = 3.0


@pytest.fixture
def app(project, store_url):
    project.configure(store_url, worker_lease=LEASE)
    with Chervil("test", store=store_url, worker_lease=LEASE) as app:
        yield app


@pytest.fixture
def hold_the_gil(project, app):
    """Starts a program for each way of working. Returns them, and their jobs, once all hold the GIL."""

    def hold_the_gil(*ways):
        jobs = [app.queue(way).add("job") for way in ways]
        programs = []
        for way in ways:
            command = [sys.executable, "-m", "tests.apps.gil", way]
            programs.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT)))
            stack.callback(programs[-1].kill)
        tick_until(app, lambda: len(project.ledger("start")) == len(ways))
        return programs, jobs

    with ExitStack() as stack:
        yield hold_the_gil


def tick_until(app, condition):
    wait_until(lambda: app.client.store.tick(LEASE) or condition(), timeout=30)


def test_a_job_keeps_its_lease(project, app, store_kind, hold_the_gil):
    ways = ["async", "pull", "sync"] + ["django"] * (store_kind == "postgres")
    programs, jobs = hold_the_gil(*ways)
    store = app.client.store
    start(store, job("unrenewed"), LEASE)
    tick_until(app, lambda: record(store, "unrenewed").losses)
    assert [(record(store, each.id).state, record(store, each.id).losses) for each in jobs] == [
        (State.ACTIVE, 0)
    ] * len(ways)

    for program in programs:
        program.stdin.write(b"!")
        program.stdin.flush()
    assert [each.finished(timeout=30) for each in jobs] == ["done"] * len(ways)
    assert sorted(project.keys("start")) == sorted(ways)


@pytest.mark.parametrize("store_kind", ["redis"])
def test_a_program_that_is_frozen_or_killed_loses_its_job(app, hold_the_gil):
    (frozen, killed, forking), jobs = hold_the_gil("sync", "pull", "forking")
    family = [child for each in (killed, forking) for child in psutil.Process(each.pid).children()]
    renewers = [child for child in family if "backup_renewer" in child.cmdline()[-1]]
    assert len(renewers) == 2
    frozen.send_signal(signal.SIGSTOP)
    killed.kill()
    forking.kill()
    tick_until(app, lambda: all(record(app.client.store, each.id).losses for each in jobs))
    assert all(is_gone(each.pid) for each in renewers)


def test_a_stand_in_that_is_killed_is_replaced_and_ends_with_its_worker(one_app):
    def renewers():
        return {
            child.pid
            for child in psutil.Process().children()
            if child.pid not in others and not is_gone(child.pid)
        }

    others = {child.pid for child in psutil.Process().children()}
    with Worker(one_app.queue("work"), print):
        [first] = renewers()
        psutil.Process(first).kill()
        wait_until(lambda: renewers() - {first})
    assert not renewers()


def test_an_in_memory_store_takes_nothing_back_for_the_time_that_its_process_stood_still():
    runs = []

    def handler(job):
        runs.append(job.id)
        ctypes.PyDLL(None).usleep(1_200_000)
        wait_past(app.client.store, 0.3)

    with (
        Chervil("test", store="sqlite:///:memory:", worker_lease=1) as app,
        Worker(app.queue("work"), handler, concurrency=2),
    ):
        added = app.queue("work").add("job")
        added.finished(timeout=30)
    assert runs == [added.id]
