from chervil.contrib.sentry import _redacted
from tests.support.scraping import port_of, scrape
from tests.support.waiting import wait_until


def test_each_dead_letter_is_reported_once_from_whichever_process_ended_it(project, monitored):
    failed = monitored.fail.delay("redis://:hunter2@host")
    for task in (monitored.overrun, monitored.crash, monitored.flaky, monitored.fail_as_expected):
        task.delay()
    monitored.app.queue("letters").add("post", "bad", max_attempts=2, backoff=0)
    monitored.talk.apply_async(("of another job",), priority=1)
    worker = project.worker("--burst", "-c", 1, REPORTED="1")
    assert worker.wait() == 0

    reports = [line for line in project.ledger("report") if line.key]
    errors = [(line.key.rpartition(".")[2], line.report["exception"]["values"][-1]) for line in reports]
    assert sorted((name, error["type"]) for name, error in errors) == [
        *[("crash", "WorkerLostError"), ("fail", "ValueError")],
        *[("overrun", "TimeLimitExceeded"), ("post", "OSError")],
    ]
    by_task = {line.key: line for line in reports}
    assert by_task[monitored.overrun.name].pid == worker.pid
    report = by_task[monitored.fail.name].report
    assert report["tags"]["chervil.job_id"] == failed.id
    assert report["exception"]["values"][-1]["stacktrace"]["frames"][-1]["function"] == "fail"
    assert "hunter2" not in str(report)
    assert "of another job" not in str(report)


def test_breadcrumbs_and_source_lines_hide_their_secrets():
    frame = {"context_line": "connect(pwd='hunter2')", "pre_context": ["DB_PASS = 'hunter2'"]}
    event = {
        "exception": {"values": [{"value": "refused", "stacktrace": {"frames": [frame]}}]},
        "breadcrumbs": {"values": [{"message": "Authorization: Token hunter2", "data": {"pwd": "hunter2"}}]},
    }
    shown = str(_redacted(event, {}))
    assert "hunter2" not in shown
    assert "Authorization" in shown


def test_a_brokers_jobs_are_reported_and_counted_too(project, redis_server, tmp_path):
    monitored = project.load("monitored", None, broker=redis_server.url, task_default_queue=tmp_path.name)
    for task in (monitored.fail, monitored.overrun, monitored.flaky):
        task.delay()
    worker = project.worker("-c", 1, "--metrics-port", 0, REPORTED="1")
    port, wanted = port_of(worker), {"completed": 1, "failed": 2, "retried": 1}

    def counts():
        return {
            status: scrape(port)["chervil_messages_processed_total", tmp_path.name, status]
            for status in wanted
        }

    wait_until(lambda: counts() == wanted, message=lambda: str(counts()))
    assert worker.stop() == 0
    assert sorted(project.keys("report")) == [monitored.fail.name, monitored.overrun.name]
    assert monitored.app.client.published.counts == {tmp_path.name: 3}
