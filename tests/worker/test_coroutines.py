"""`async def` tasks, and callers that await."""

import asyncio

import pytest

from chervil.exceptions import (
    DuplicateJob,
    SoftTimeLimitExceeded,
    TaskRevokedError,
    TimeLimitExceeded,
    TimeoutError,
)
from tests.support.project import is_gone
from tests.support.waiting import wait_until


@pytest.fixture
def tasks(project, store_url):
    return project.load("coroutines", store_url)


def test_hundreds_run_at_once_on_one_loop_each_with_its_own_request(project, tasks):
    project.worker("-c", 200, "--processes", 1)
    results = tasks.wait.delay_many([(index, "go") for index in range(210)])
    project.wait_for("start", count=200)
    wait_until(lambda: tasks.app.counts() == {"default": {"active": 200, "waiting": 10}})
    assert len(project.ledger("start")) == 200
    project.open_gate("go")
    assert results.get(timeout=30) == [[job_id, True] for job_id in results.ids]
    assert len({line.pid for line in project.ledger("start")}) == 1


def test_awaiting_callers(project, tasks):
    async def main():
        results = await asyncio.gather(*(tasks.add.adelay(index, 1) for index in range(300)))
        waits = asyncio.gather(*(result.aget(timeout=40) for result in results))
        with pytest.raises(TimeoutError):  # the loop runs on while 300 others wait
            await results[0].aget(timeout=0.05)
        twins = [tasks.add.aapply_async((1, 1), task_id="twin") for _ in range(2)]
        first, second = await asyncio.gather(*twins, return_exceptions=True)
        assert isinstance(second, DuplicateJob)
        await asyncio.to_thread(project.worker)
        assert await waits == list(range(1, 301))
        assert await first.aget(timeout=20) == 2
        assert await (await tasks.add.adelay_many([(1, 2), {"x": 3, "y": 4}])).aget(timeout=20) == [3, 7]
        assert await (await tasks.flaky.adelay()).aget(timeout=20) == 2
        assert await (await tasks.fan_out.adelay()).aget(timeout=20) == 5

    asyncio.run(main())


def test_a_child_runs_one_sync_task_at_a_time_beside_coroutines(project, tasks):
    project.worker("--processes", 1)
    waiting = tasks.wait.delay_many([(index, "go") for index in range(5)])
    project.wait_for("start", count=5)
    tasks.block.delay_many([(f"sync {index}", 0.1) for index in range(4)]).get(timeout=20)
    starts, ends = project.ledger("start")[5:], project.ledger("end")
    assert all(end.at <= start.at for end, start in zip(ends[:3], starts[1:], strict=True))
    project.open_gate("go")
    waiting.get(timeout=20)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"time_limit": 0.3}, TimeLimitExceeded),
        ({"soft_time_limit": 0.3}, SoftTimeLimitExceeded),
        ({}, TaskRevokedError),
    ],
)
def test_a_coroutine_is_stopped_by_cancelling_it(project, tasks, options, error):
    project.worker("--processes", 1)
    neighbour = tasks.wait.delay("neighbour", "go")
    result = tasks.wait.apply_async(["victim", "never"], **options)
    project.wait_for("start", count=2)
    if not options:
        result.revoke(terminate=True)
    with pytest.raises(error):
        result.get(timeout=20)
    assert project.keys("end") == ["victim"]
    project.open_gate("go")
    neighbour.get(timeout=20)
    assert len(project.ledger("start", "neighbour")) == 1


@pytest.mark.parametrize("name", ["stubborn", "run_subprocess"])
def test_its_child_is_killed_if_cancelling_is_not_enough(project, sqlite_url, name):
    tasks = project.load("coroutines", sqlite_url)
    project.worker("--processes", 1)
    neighbour = tasks.wait.delay("neighbour", "go")
    with pytest.raises(TimeLimitExceeded):
        getattr(tasks, name).apply_async(["victim"], time_limit=0.5).get(timeout=20)
    [start] = project.ledger("start", "victim")
    wait_until(lambda: is_gone(getattr(start, "subprocess", start.pid)))
    project.open_gate("go")
    neighbour.get(timeout=20)
    assert tasks.app.job(neighbour.id).losses == 0
