"""Tasks and surroundings that could hang a worker, or make it report the wrong outcome."""

import os
import sys

import pytest

from chervil.exceptions import RemoteError
from tests.support.project import is_gone
from tests.support.waiting import wait_until


@pytest.fixture
def tasks(project, sqlite_url):
    return project.load("unruly", sqlite_url)


@pytest.mark.parametrize("command", [["cat"], ["cat", "/dev/tty"]])
def test_a_subprocess_that_reads_the_terminal_gets_nothing(project, tasks, command):
    keyboard, terminal = os.openpty()
    with open(keyboard), open(terminal):
        project.worker("-c", 1, TERMINAL=os.ttyname(terminal))
        assert tasks.read_with.delay(command).get(timeout=20) == ""


@pytest.mark.parametrize(("ending", "status"), [("exit", 3), ("return", 0)])
def test_a_tasks_fork_neither_reports_nor_takes_jobs(project, tasks, ending, status):
    project.worker("-c", 1)
    assert tasks.fork_and.delay(ending).get(timeout=20) == status


def test_no_coroutine_can_end_the_loop(project, tasks):
    project.worker("-c", 1)
    with pytest.raises(RemoteError, match="3"):
        tasks.exit_in_a_subtask.delay().get(timeout=20)
    assert tasks.stop_the_loop.delay().get(timeout=20) == "went on"


def test_an_outcome_leaves_although_another_coroutine_blocks_the_loop(project, tasks):
    project.worker("--processes", 1)
    prompt, _ = tasks.end_together.delay_many([(False,), (True,)])
    prompt.get(timeout=20)
    assert prompt.successful()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can widen a pipe")
def test_a_result_is_read_whole_from_a_wide_pipe(project, tasks):
    project.worker("-c", 1)
    assert len(tasks.return_through_wide_pipes.delay(500_000).get(timeout=20)) == 500_000


def test_a_replaced_child_that_cannot_exit_is_killed(project, tasks):
    project.worker("-c", 1, "--max-tasks-per-child", 1)
    child = tasks.leave_a_thread.delay().get(timeout=20)
    wait_until(lambda: is_gone(child), timeout=20)


def test_an_isolated_child_that_cannot_exit_gives_its_slot_back(project, tasks):
    project.worker("-c", 1)
    tasks.crash_twice_then_leave_a_thread.delay("suspect").get(timeout=20)
    assert tasks.pid.delay().get(timeout=20)


def test_children_outnumber_a_low_limit_on_open_files(project, tasks):
    project.worker("-c", 12, MOST_OPEN_FILES="64 1024")
    assert tasks.pid.delay().get(timeout=20)


def test_a_limit_on_open_files_that_cannot_be_raised_is_explained(project, tasks):
    worker = project.start("worker", "-c", 12, MOST_OPEN_FILES="64 64")
    assert worker.wait() == 1
    assert "ulimit -n" in worker.log
    assert "Traceback" not in worker.log
