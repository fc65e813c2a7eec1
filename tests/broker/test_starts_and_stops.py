import signal

from chervil import uuid


def test_a_worker_whose_children_cannot_start_holds_no_message(project, server):
    tasks = project.load("starting", None, broker=server.url, task_default_queue=uuid())
    flags = "-c", 1, "--max-tasks-per-child", 1
    broken = project.worker(*flags, FAILING="worker_process_init")
    project.open_gate("broken")
    tasks.work.delay_many([(number,) for number in range(5)])
    broken.wait_for_log("before it was ready")
    project.worker("-c", 1)
    assert len({line.pid for line in project.wait_for("start", count=5)}) == 2


def test_shutdown_waits_past_its_timeout_for_an_at_most_once_task(project, server, redis_server):
    core = project.load("core", None, broker=server.url, backend=redis_server.url, task_default_queue=uuid())
    once = core.at_most_once.delay("once", gate="go")
    worker = project.worker("-c", 1, "--shutdown-timeout", 0)
    project.wait_for("start")
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("Still waiting for jobs with acks_late=False")
    project.open_gate("go")
    assert (worker.wait(), once.get(timeout=20)) == (0, "once")
