"""A handler never gets a task's call, and a job with a task's name runs that task."""

import pytest

from chervil import Chervil, Worker
from chervil.contrib.testing import Sandbox
from chervil.exceptions import NotRegistered
from tests.support.waiting import wait_until


def has_waited(app, result):
    job = app.job(result.id)
    return job.state == "delayed" and job.retries == job.losses == 0


def test_a_new_task_waits_for_a_newer_worker_on_a_queue_with_a_handler(project, served):
    results = [served.app.send_task("brand_new", queue=name) for name in ("plain", "awaited", "batched")]
    worker = project.worker("--processes", 1)
    for result in results:
        worker.wait_for_log(f"brand_new[{result.id}] waits up to")
    assert served.plain.add("no_task", "data").finished(timeout=20) == "data"
    assert worker.stop() == 0
    assert (project.keys("start"), project.keys("batch"), project.keys("echo")) == (["data"], [], [])

    project.load("core", served.app.store_url)
    project.worker("-c", 1, "-Q", "plain,awaited,batched", IS_NEWER="1")
    assert [result.get(timeout=30) for result in results] == ["new"] * 3


def test_a_worker_runs_the_task_that_a_job_is_named_after(project, served):
    jobs = [served.app.queue(name).add(served.echo.name, name) for name in ("plain", "awaited", "batched")]
    project.worker("--processes", 1)
    assert [job.finished(timeout=20) for job in jobs] == ["plain", "awaited", "batched"]
    assert (len(project.keys("echo")), project.keys("start"), project.keys("batch")) == (3, [], [])


@pytest.mark.parametrize("batch_size", [None, 2])
def test_an_in_process_worker_leaves_a_task(app, queue, batch_size):
    result, job = app.send_task("brand_new", queue=queue.name), queue.add("plain")
    with Worker(queue, lambda given: None, batch_size=batch_size):
        job.finished(timeout=20)
        wait_until(lambda: has_waited(app, result))


def test_pull_leaves_a_task_and_gives_up_only_on_an_unknown_one(app, queue):
    app.conf.unknown_task_grace = 0
    known = app.task(name="known")(lambda: None).apply_async(queue=queue.name)
    unknown, job = app.send_task("unknown", queue=queue.name), queue.add("known")
    assert queue.pull().id == job.id
    assert app.job(known.id).state in ("delayed", "waiting")
    with pytest.raises(NotRegistered):
        unknown.get(timeout=20)


def test_a_job_runs_the_task_of_its_name_with_or_without_a_handler():
    app = Chervil(set_as_current=False)

    @app.task(name="welcome")
    async def welcome(data):
        return "task"

    app.queue("handled").process(lambda job: "handler")
    with Sandbox(app) as sandbox:
        jobs = [app.queue(name).add("welcome") for name in ("handled", "bare")]
        jobs.append(app.queue("handled").add("other"))
        sandbox.run_until_idle(["handled", "bare"])
        assert [job.finished(timeout=0) for job in jobs] == ["task", "task", "handler"]
