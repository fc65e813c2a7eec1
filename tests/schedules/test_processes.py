"""Real schedulers, in real time."""

import os
import random
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from chervil import chord
from chervil.client.options import JobOptions
from chervil.store.records import Query
from tests.support.project import ROOT, is_gone
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

PERIOD = 0.2

REGISTRAR = f"""
import time
from tests.apps.scheduled import app
while True:
    for number in range(5):
        app.add_cron(f"steady {{number}}", {PERIOD}, f"steady {{number}}")
    print(flush=True)
    time.sleep(0.02)
"""


def load(project, store_url, period=PERIOD, **settings):
    entries = {"often": {"task": "tick", "schedule": period, "args": ["often"]}} if period else None
    # A long grace, so that a slow machine is not taken for an outage.
    return project.load("scheduled", store_url, beat_schedule=entries, beat_grace=120, **settings).app


def ticks(app, name):
    records = app.client.scan(Query(name=name))
    headers = [JobOptions.decode(record.options).headers for record in records]
    return sorted(datetime.fromisoformat(each["scheduled_at"]).timestamp() for each in headers)


def wait_for_more(app, name, count):
    wanted = len(ticks(app, name)) + count
    wait_until(lambda: len(ticks(app, name)) >= wanted, 30, f"{wanted} ticks of {name}")


def assert_none_missed_or_repeated(app, name):
    assert {round(later - sooner, 3) for sooner, later in pairwise(ticks(app, name))} == {PERIOD}


def test_three_schedulers_that_keep_dying_fire_each_tick_once(project, store_url):
    app, rng = load(project, store_url), random.Random(31)
    schedulers = [project.start("beat") for _ in range(3)]
    for _ in range(5):
        for scheduler in schedulers:
            scheduler.wait_for_log("beat ready.")
        wait_for_more(app, "tick", 3)
        schedulers.pop(rng.randrange(3)).kill()
        schedulers.append(project.start("beat"))
    assert [scheduler.wait_for_log("beat ready.").stop() for scheduler in schedulers] == [0] * 3
    assert_none_missed_or_repeated(app, "tick")
    assert app.list_crons()[0].fired == len(ticks(app, "tick")) >= 15


def test_changes_to_some_entries_disturb_no_others(project, store_url):
    app = load(project, store_url, period=None)
    for _ in range(2):
        project.start("beat").wait_for_log("beat ready.")
    command = [sys.executable, "-c", REGISTRAR]
    registrars = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        assert [registrar.stdout.readline() for registrar in registrars] == [b"\n"] * 2
        app.add_cron("one-off", datetime.now(UTC) + timedelta(seconds=0.5), "one-off")
        app.add_cron("unknown", PERIOD, "no.such.task")
        for edit in range(6):
            app.add_cron("edited", PERIOD + edit / 100, "edited", [edit])
            wait_for_more(app, "steady 0", 2)
        wait_for_more(app, "edited", 1)
        assert [registrar.poll() for registrar in registrars] == [None] * 2
    finally:
        for registrar in registrars:
            registrar.kill()
            registrar.communicate()
    for name in [*(f"steady {number}" for number in range(5)), "no.such.task"]:
        assert_none_missed_or_repeated(app, name)
    assert len(ticks(app, "one-off")) == 1


@pytest.mark.parametrize("store_kind", ["redis", "postgres"])
def test_a_scheduler_rides_out_lost_replies_and_an_outage(project, store_url):
    app, port = load(project, store_url), urlsplit(store_url).port
    with Proxy(port) as proxy:
        load(project, proxy.url_for(store_url), store_timeout=0.5)
        scheduler = project.start("beat").wait_for_log("beat ready.")
        wait_for_more(app, "tick", 1)
        proxy.swallow_next_reply(b"scheduled_at")
        wait_for_more(app, "tick", 3)
        proxy.refuse()
        proxy.reset()
        scheduler.wait_for_log("Schedules are on hold")
        proxy.repoint(port)
        wait_for_more(app, "tick", 8)
        assert scheduler.stop() == 0
    assert_none_missed_or_repeated(app, "tick")


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_worker_with_beat_fires_and_replaces_a_dead_scheduler(project, sqlite_url, start_method):
    app = load(project, sqlite_url)
    worker = project.worker("-B", "-c", 1, "--start-method", start_method)
    project.wait_for("tick", count=2)
    [first] = app._registry.schedulers()
    os.kill(first.pid, signal.SIGKILL)
    wait_for_more(app, "tick", 2)
    [second] = [each for each in app._registry.schedulers() if each.pid != first.pid]
    assert worker.stop() == 0
    assert is_gone(second.pid)
    assert second not in app._registry.schedulers()
    assert_none_missed_or_repeated(app, "tick")
    assert "no scheduler is running" not in worker.log


def test_a_stuck_schedule_holds_up_no_job_and_dies_with_its_worker(project, sqlite_url):
    app = load(project, sqlite_url, period=None)
    worker = project.worker("-B", "-c", 1, STUCK_SCHEDULE="1")
    [asked] = project.wait_for("asked")
    assert app.send_task("echo", [7]).get(timeout=20) == 7
    wait_until(lambda: not app.list_crons()[0].has_scheduler, message="the stuck scheduler to be given up")
    family = worker.family()
    assert asked.pid in [process.pid for process in family]
    worker.kill()
    wait_until(lambda: all(is_gone(process.pid) for process in family))


@pytest.mark.parametrize("is_in_code", [True, False])
def test_a_worker_fires_nothing_and_says_that_nobody_does(project, sqlite_url, is_in_code):
    app = load(project, sqlite_url, period=PERIOD if is_in_code else None, worker_lease=1)
    if not is_in_code:
        app.add_cron("stored", PERIOD, "tick", ["stored"])
    project.worker("-c", 1).wait_for_log("or run: chervil -A tests.apps.scheduled beat")
    assert ticks(app, "tick") == []


@pytest.mark.parametrize("command", [["beat"], ["worker", "-B"]])
def test_a_bad_entry_ends_the_command_and_is_named(project, sqlite_url, command):
    load(project, sqlite_url, period="0 25 * * *")
    process = project.start(*command)
    assert process.wait() == 1
    assert "Error: The schedule 'often' is not valid" in process.log
    assert "Traceback" not in process.log


@pytest.mark.parametrize("shape", ["chain", "chord", "link"])
def test_a_tick_can_be_a_workflow(project, sqlite_url, shape):
    app = load(project, sqlite_url, period=None)
    first, last = app.tasks["echo"].s(7), app.tasks["tick"].s()
    canvas = {"chain": first | last, "chord": chord([first], last), "link": first.clone(link=last)}[shape]
    app.add_cron("flow", PERIOD, canvas, overlap=False)
    project.worker("-B", "-c", 1)
    runs = project.wait_for("tick", [7] if shape == "chord" else 7, count=2)
    assert runs[0].id != runs[1].id
