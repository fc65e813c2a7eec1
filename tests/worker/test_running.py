"""Tasks sent by a real client, run by a real worker."""

import time
from datetime import timedelta

import pytest

from chervil.exceptions import (
    DecodeError,
    DuplicateJob,
    EncodeError,
    MaxRetriesExceededError,
    NotRegistered,
    Reject,
    RemoteError,
    ResultExpired,
    TaskRevokedError,
    WaitInsideTask,
)
from chervil.store.records import NewJob
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("store_kind", "pool"),
    [
        ("sqlite", "prefork"),
        ("redis", "prefork"),
        ("postgres", "prefork"),
        ("redis", "threads"),
        ("postgres", "solo"),
    ],
)
def test_a_call_returns_its_value(project, core, pool):
    project.worker("-P", pool)
    assert core.add.delay(4, 5).get(timeout=20) == 9
    assert core.app.send_task(core.add.name, [1], {"y": 2}).get(timeout=20) == 3
    assert core.add.delay_many([(i, i) for i in range(2500)]).get(timeout=60) == list(range(0, 5000, 2))


def test_prints_and_logs_show_at_once(project, sqlite_url):
    core = project.load("core", sqlite_url)
    worker = project.worker("--loglevel=info")
    result = core.talk.delay("hello there")
    result.get(timeout=20)
    assert "] hello there\n" in worker.log
    assert f"{core.talk.name}[{result.id}]: logged hello there" in worker.log
    assert f"[{result.id}] succeeded" in worker.log


def test_mistakes_in_a_task_fail_only_that_job(project, sqlite_url):
    core = project.load("core", sqlite_url)
    worker = project.worker("-c", 1)
    for task, error in [(core.unencodable, EncodeError), (core.exit_politely, RemoteError)]:
        with pytest.raises(error):
            task.delay().get(timeout=20)
    with pytest.raises(WaitInsideTask):
        core.wait_inside.delay().get(timeout=20)
    assert "Child" not in worker.log.replace("/Child", "")


def test_retry_without_an_error_runs_out(project, sqlite_url):
    app = project.load("core", sqlite_url).app
    restless = app.task(lambda self: self.retry(), bind=True, name="restless")
    with pytest.raises(MaxRetriesExceededError):
        restless.apply().get()


@pytest.mark.parametrize("is_eager", [False, True])
def test_hooks_run_in_order(project, sqlite_url, is_eager):
    core = project.load("core", sqlite_url, task_always_eager=is_eager)
    if not is_eager:
        project.worker()
    assert core.hooked.delay(2).get(timeout=20) == 3
    with pytest.raises(ZeroDivisionError) as raised:
        core.hooked.delay(0).get(timeout=20)
    both = ["before_start", "call", "on_retry KeyError('once')", "before_start", "call"]
    assert project.keys("hook") == [
        *[*both, "on_success 3", "after_return SUCCESS"],
        *[*both, f"on_failure {raised.value!r}", "after_return FAILURE"],
    ]


def test_a_rejected_job_is_requeued_or_dead(project, core):
    project.worker("-c", 1)
    with pytest.raises(Reject, match="not now"):
        core.reject.delay("r", requeue_times=2).get(timeout=20)
    assert project.keys("start") == ["r"] * 3


def test_a_task_id_can_be_reused_once_its_job_has_ended(project, core):
    first = core.add.apply_async((1, 1), task_id="nightly")
    with pytest.raises(DuplicateJob, match="nightly"):
        core.add.apply_async((2, 2), task_id="nightly")
    project.worker()
    assert first.get(timeout=20) == 2
    for number in range(20):
        assert core.add.apply_async((number, 0), task_id="nightly").get(timeout=20) == number


def test_an_expired_job_does_not_run(project, core):
    late = core.work.apply_async(["late"], expires=-1)
    in_time = core.work.apply_async(["in time"], expires=timedelta(hours=1))
    project.worker()
    with pytest.raises(TaskRevokedError, match="expired"):
        late.get(timeout=20)
    in_time.get(timeout=20)
    assert (late.state, project.keys("start")) == ("REVOKED", ["in time"])


def test_a_result_that_is_gone_says_so(project, store_url):
    core = project.load("core", store_url, result_expires=0.05)
    project.worker()
    result = core.add.delay(1, 2)
    wait_until(lambda: core.app.job(result.id) is None)
    with pytest.raises(ResultExpired):
        result.get(timeout=20)


def test_priorities_run_in_exact_order_and_survive_a_retry(project, core):
    priorities = [3, 9, 0, 5, 9, 1, 0, 7, 3, 2, 8, 4, 6, 5, -1]
    for index, priority in enumerate(priorities):
        core.work.apply_async([index], priority=priority)
    assert project.start("worker", "-c", 1, "--burst").wait() == 0
    assert project.keys("start") == sorted(range(len(priorities)), key=lambda index: -priorities[index])

    urgent = core.flaky.apply_async(["urgent", 1, 3600], priority=5)
    assert project.start("worker", "--burst").wait() == 0
    assert core.app.job(urgent.id).record.priority == 5


def test_celerys_direction_of_priority_is_kept(project, sqlite_url):
    core = project.load("core", sqlite_url, app_class="Celery", priority_order="lower_first")
    for priority in (9, 0, 5):
        core.work.apply_async([priority], priority=priority)
    assert project.start("worker", "-c", 1, "--burst").wait() == 0
    assert project.keys("start") == [0, 5, 9]


def test_an_unknown_task_waits_for_a_newer_worker(project, core):
    old = project.worker()
    result = core.app.send_task("brand_new")
    old.wait_for_log("for a newer worker")
    claims, until = set(), time.monotonic() + 1.5
    while time.monotonic() < until:
        claims.add(core.app.job(result.id).started_at)
    assert len(claims) <= 5, "the old worker spins on the job"
    project.worker(IS_NEWER="1")
    old.stop()
    assert result.get(timeout=30) == "new"
    assert (project.keys("start"), core.app.job(result.id).retries) == (["brand_new"], 0)


def test_a_task_that_nobody_knows_becomes_a_dead_letter(project, store_url):
    core = project.load("core", store_url, unknown_task_grace=0.7)
    project.worker()
    with pytest.raises(NotRegistered, match="brand_new"):
        core.app.send_task("brand_new").get(timeout=20)


def test_a_job_that_cannot_be_read_is_a_dead_letter_with_its_bytes(project, core):
    payloads = {"garbage": b"\xff{", "wrong shape": b'"ab"', "empty": b""}
    jobs = [NewJob(name, "default", core.add.name, payload) for name, payload in payloads.items()]
    core.app.client.add([*jobs, NewJob("options", "default", core.add.name, b"[[1,2],{}]", b"[")])
    project.worker()
    for name in [*payloads, "options"]:
        with pytest.raises(DecodeError):
            core.app.AsyncResult(name).get(timeout=20)
    assert {name: core.app.job(name).record.payload for name in payloads} == payloads
