"""The flags that `worker` and `beat` have from Celery, and `doctor`."""

import os
import signal
import subprocess
import sys

import pytest
from celery.bin.celery import celery

from chervil.admin.cli import main
from chervil.admin.cli.serve import beat, worker
from tests.support.project import WorkerProcess, is_gone
from tests.support.waiting import wait_until


@pytest.fixture
def core(project, sqlite_url):
    return project.load("core", sqlite_url)


def flags(command):
    return {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}


def test_celerys_flags_are_accepted():
    assert flags(celery) - flags(main) == {"--loader"}
    assert flags(celery.commands["worker"]) - flags(worker) <= {"--scheduler"}
    assert flags(celery.commands["beat"]) - flags(beat) <= {"-S", "--scheduler"}


def test_a_usual_celery_command_line_works(project, core):
    core.add.delay(1, 1)
    core.add.apply_async((1, 1), queue="slow")
    line = "-Ofair -E --without-gossip --without-mingle --without-heartbeat --prefetch-multiplier=1"
    process = project.worker(
        *line.split(), "-c", 1, "-Q", "default,slow", "-X", "slow", "--purge", "--time-limit", 0.1
    )
    assert "Purged jobs: 1." in process.log
    assert type(core.work.delay("late", 60).get(30, propagate=False)).__name__ == "TimeLimitExceeded"
    assert core.app.counts()["slow"]["waiting"] == 1


def test_autoscale_follows_the_load(project, core):
    process = project.worker("--autoscale", "3,1", AUTOSCALE_KEEPALIVE="0.2")
    at_rest = len(process.family())
    results = core.work.delay_many([(key, 0, "go") for key in range(5)])
    project.wait_for("start", count=3)
    assert len(process.family()) == at_rest + 2
    project.open_gate("go")
    results.get(30)
    assert len({line.pid for line in project.ledger("start")}) == 3
    wait_until(lambda: len(process.family()) == at_rest)


def test_a_child_that_grows_too_large_is_replaced_between_jobs(project, sqlite_url):
    tasks = project.load("heard", sqlite_url)
    project.worker("-c", 1, "--max-memory-per-child", 150_000)
    small, large, after = (tasks.grow.delay(megabytes).get(30) for megabytes in (1, 160, 1))
    assert small == large != after


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_the_log_and_prints_go_to_the_logfile(project, sqlite_url, start_method):
    tasks = project.load("heard", sqlite_url)
    tasks.talk.delay()
    pattern = project.folder / "logs/%n%I.log"
    process = project.worker(
        "-c", 1, "-n", "w1@here", "-f", pattern, "--burst", "--start-method", start_method
    )
    assert process.wait() == 0
    printed, logged = (project.folder / "logs/w1.log").read_text().splitlines()[-2:]
    assert printed.endswith("WARNING/Child-1] printed 1")
    assert tasks.talk.name in logged
    assert "logged" not in process.log
    assert not (project.folder / "logs/w1.log").stat().st_mode & 0o007


@pytest.mark.parametrize("command", ["worker", "beat"])
def test_a_pidfile_keeps_out_a_second_start(project, core, command):
    pidfile = project.folder / "run.pid"
    with subprocess.Popen(["true"]) as dead:
        pidfile.write_text(str(dead.pid))
    first = project.start(command, "--pidfile", pidfile).wait_for_log(" ready.")
    assert pidfile.read_text() == f"{first.pid}\n"
    second = project.start(command, "--pidfile", pidfile)
    assert second.wait() == 1
    assert f"Process {first.pid} holds" in second.log
    assert first.stop() == 0
    assert not pidfile.exists()


def test_a_detached_worker_runs_on(project, core):
    pidfile = project.folder / "run.pid"
    assert project.start("worker", "-c", 1, "--detach", "--pidfile", pidfile, "--umask", "077").wait() == 0
    pid = int(pidfile.read_text())
    try:
        assert core.add.delay(1, 2).get(30) == 3
    finally:
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: is_gone(pid))
    assert not pidfile.exists()


def test_remap_sigterm_stops_at_once_and_hands_jobs_back(project, sqlite_url):
    core = project.load("core", sqlite_url, worker_shutdown_timeout=None)
    process, result = project.worker("-c", 1, REMAP_SIGTERM="SIGQUIT"), core.work.delay("key", 0, "never")
    project.wait_for("start")
    assert process.stop() == 0
    assert core.app.job(result.id).state == "waiting"


def run_in_folder(project, *arguments):
    command = [sys.executable, "-m", "chervil", "--workdir", str(project.folder), *arguments]
    project.workers.append(WorkerProcess(command, project.folder / "command.log", os.environ))
    return project.workers[-1]


def write_task(project, value):
    """Always at one time, as edits within a second seem to Python's cache of bytecode."""
    draft = project.folder / "mine.draft"
    draft.write_text(f"import chervil\nchervil.shared_task(lambda: {value}, name='mine')\n")
    os.utime(draft, (1e9, 1e9))
    draft.replace(project.folder / "mine.py")


def test_celeryconfig_and_flags_reach_spawned_children(project, core, sqlite_url):
    (project.folder / "celeryconfig.py").write_text(
        "CELERY_DEFAULT_QUEUE = 'default'\nworker_concurrency = 1\n"
    )
    write_task(project, 1)
    run_in_folder(project, "--store", sqlite_url, "worker", "-I", "mine", "--start-method", "spawn")
    assert core.app.send_task("mine").get(40) == 1


def test_reload_restarts_on_a_change_and_outlives_a_mistake(project, core, sqlite_url, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (project.folder / "shop.py").write_text(
        f"import chervil, mine\napp = chervil.Chervil(store={sqlite_url!r})\n"
    )
    write_task(project, 1)
    process = run_in_folder(project, "-A", "shop", "worker", "-c", "1", "--reload")
    try:
        assert core.app.send_task("mine").get(40) == 1
        write_task(project, "(")
        process.wait_for_log("SyntaxError")
        write_task(project, 222)
        assert core.app.send_task("mine").get(40) == 222
    finally:
        family = process.family()
        assert process.stop() == 0
    wait_until(lambda: all(is_gone(each.pid) for each in family))


def test_doctor_reports_settings_and_the_store(project, sqlite_url):
    settings = {"task_time_limit": 5, "worker_prefetch_multiplier": 1, "task_time_limt": 5}
    project.load("core", sqlite_url, **settings).add.delay(1, 2)
    well = project.start("doctor")
    assert well.wait() == 0
    for words in (
        "honoured     task_time_limit",
        "unnecessary  worker_prefetch",
        "mean task_time_limit?",
        "serves 'default'",
    ):
        assert words in well.log

    missing = project.folder / "missing.db"
    project.configure(f"sqlite:///{missing}", worker_consumer="mine:Consumer")
    ill = project.start("doctor")
    assert ill.wait() == 1
    assert "refused      worker_consumer" in ill.log
    assert not missing.exists()
