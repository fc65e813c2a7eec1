import logging

import pytest

from chervil import uuid
from chervil.exceptions import TimeLimitExceeded, WorkerLostError
from chervil.store.records import NewJob

START = ["import_modules", "celeryd_init", "worker_init", "after_setup_logger", "celeryd_after_setup"]


@pytest.fixture
def tasks(project, sqlite_url):
    return project.load("heard", sqlite_url, unknown_task_grace=0)


def start(project, *flags, **environment):
    return project.worker("-c", 1, "-n", "default@here", *flags, LISTEN="1", **environment)


def test_a_workers_life_is_heard_in_order(project, tasks):
    worker = project.worker("-c", 1, "-n", "mail@here", "--heartbeat-interval", 0.01, LISTEN="1")
    tasks.sleep.apply_async((0,), queue="mail").get(30)  # celeryd_init has chosen the queue
    project.wait_for("heartbeat_sent", count=2)
    assert worker.stop() == 0
    order = [*START, "worker_before_create_process", "worker_process_init", "worker_ready"]
    lines = [project.ledger(name)[0] for name in [*order, "worker_shutting_down", "worker_shutdown"]]
    assert lines == sorted(lines, key=lambda line: line.at)
    assert project.keys("after_setup_logger") == [["root", logging.WARNING]]
    assert project.keys("worker_ready") == [["mail@here", "test"]]
    assert project.keys("worker_shutting_down") == [["mail@here", "SIGTERM", "Warm"]]
    assert (project.keys("task_received"), project.keys("task_success")) == ([tasks.sleep.name], [True])
    assert lines[-1].pid == lines[-3].pid != worker.pid


def test_a_stuck_receiver_holds_up_no_job(project, tasks):
    start(project, READY_GATE="ready")
    project.wait_for("stuck")
    tasks.sleep.delay(0).get(30)
    assert project.ledger("worker_ready") == []


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_jobs_that_the_supervisor_ends_are_heard_once(project, tasks, start_method):
    worker = start(project, "--start-method", start_method)
    with pytest.raises(TimeLimitExceeded):
        tasks.sleep.apply_async((60,), time_limit=0.1).get(30)
    with pytest.raises(WorkerLostError):
        tasks.crash.delay("key").get(30)
    starts = len(project.ledger("start"))
    running = tasks.sleep.delay(61)
    project.wait_for("start", count=starts + 1)
    running.revoke(terminate=True)
    project.wait_for("task_revoked")
    worker.stop()
    assert project.keys("task_failure") == [["TimeLimitExceeded", [60]], ["WorkerLostError", ["key"]]]
    assert project.keys("on_failure") == ["TimeLimitExceeded", "WorkerLostError"]
    assert project.keys("task_revoked") == [[[61], True, False]]
    assert worker.pid not in {line.pid for line in project.ledger("task_failure")}


def test_jobs_that_cannot_run_are_heard(project, tasks):
    tasks.sleep.apply_async((1,), expires=-1)
    tasks.sleep.delay("not a number")
    tasks.app.send_task("stranger")
    tasks.app.client.add([NewJob("torn", "default", tasks.sleep.name, b"{")])
    assert start(project, "--burst").wait() == 0
    assert project.keys("task_revoked") == [[[1], False, True]]
    assert project.keys("task_failure") == [["TypeError", ["not a number"]]]
    assert (project.keys("task_unknown"), project.keys("task_rejected")) == (["stranger"], ["DecodeError"])


def test_a_retry_is_a_publish_whose_headers_reach_the_next_attempt(project, tasks):
    start(project)
    tasks.trace.apply_async(headers={"trace": "first"}).get(30)
    assert project.keys("trace") == [["first", "first"], ["try 1", "try 1"]]
    assert project.keys("after_task_publish") == [tasks.trace.name]


def test_setup_logging_takes_the_log_over(project, tasks):
    tasks.talk.delay()
    # Unbuffered, print writes in pieces, and the supervisor's own line can land between them.
    worker = start(project, "--burst", OWN_LOGGING="1", PYTHONUNBUFFERED="")
    assert worker.wait() == 0
    assert {"printed 1", "logged"} <= set(worker.log.splitlines())
    assert (len(project.ledger("setup_logging")), project.ledger("after_setup_logger")) == (1, [])


def test_signals_are_heard_on_a_broker_too(project, redis_server):
    queue = f"signals-{uuid()}"
    tasks = project.load(
        "heard", None, broker=redis_server.url, task_default_queue=queue, unknown_task_grace=0
    )
    project.worker("-c", 1, "-n", f"{queue}@here", LISTEN="1")
    tasks.app.send_task("stranger")
    tasks.sleep.apply_async((60,), time_limit=0.1)
    tasks.trace.apply_async(headers={"trace": "first"})
    project.wait_for("trace", count=2)
    project.wait_for("task_failure")
    assert project.keys("trace") == [["first", "first"], ["try 1", "try 1"]]
    assert project.keys("task_failure") == [["TimeLimitExceeded", [60]]]
    assert project.keys("task_unknown") == ["stranger"]
