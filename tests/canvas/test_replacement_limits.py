"""The steps that replace a job with a `group_key` obey that key's limits."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest

from chervil import group
from chervil.canvas import replace
from chervil.exceptions import KeyDeadlock
from chervil.store.records import Delete
from tests.support import stores
from tests.support.waiting import wait_until


def fan_out(tasks, name, width, **kwargs):
    members = [tasks.step.s(key=f"{name}{n}", **kwargs).set(group_key="k") for n in range(width)]
    return tasks.step.apply_async(kwargs={"key": "parent", "becomes": group(members)}, group_key="k")


def test_members_with_their_jobs_key_keep_to_its_concurrency(project, tasks):
    tasks.app.queue("default").set_group_limits(concurrency=2)
    results = [fan_out(tasks, name, 2, seconds=0.1) for name in "ab"]
    project.worker("-P", "threads", "-c", 6)
    assert [len(result.get(timeout=30)) for result in results] == [2, 2]
    lines = project.ledger("run") + project.ledger("returned")
    changes = sorted((line.at, 1 if line.event == "run" else -1) for line in lines if line.key != "parent")
    assert max(accumulate(change for _, change in changes)) <= 2


def test_of_two_jobs_that_close_a_circle_at_once_only_one_fails(project, sqlite_url):
    client = project.load("canvas", sqlite_url).app.client
    held = {key: {"q": {key: replace.turn_key(key, key)}} for key in "ab"}
    steps = {
        key: replace.with_substitute_key(stores.job(key, group_key=other), held[key])
        for key, other in ("ab", "ba")
    }
    stores.add(client.store, *(stores.job(f"holder-{key}", group_key=key) for key in "ab"), *steps.values())
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(replace.refuse_deadlock, client, [steps["a"]], held["a"], are_stored=True)
        with pytest.raises(KeyDeadlock):
            replace.refuse_deadlock(client, [steps["b"]], held["b"], are_stored=True)
        client.change(["b"], Delete())
        assert patient.result() is None


def test_the_replacement_of_a_job_whose_unique_key_is_taken_is_not_retried(project, sqlite_url):
    tasks = project.load("canvas", sqlite_url)
    project.worker("-c", 1)
    becomes = tasks.step.s(key="inner", fails="mended")
    dead = tasks.step.apply_async(kwargs={"key": "outer", "becomes": becomes}, unique_key="u")
    wait_until(dead.ready)
    tasks.step.apply_async(kwargs={"key": "newer"}, unique_key="u", countdown=3600)
    assert not tasks.app.job(dead.id).retry()
    assert dead.workflow.retry() == 0
    assert tasks.app.counts() == {"default": {"delayed": 1, "failed": 2}}
