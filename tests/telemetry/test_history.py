import time
from concurrent.futures import ThreadPoolExecutor

from chervil import Chervil
from chervil.operations import open_app
from chervil.operations.history import history
from chervil.queues import Worker
from chervil.store.records import Outcome, OutcomeKind
from chervil.telemetry.meter import HistoryRecorder, Meter
from tests.support.waiting import wait_until


def totals(app, seconds=600, queue=None):
    buckets = history(app, seconds, queue)
    return [sum(getattr(each, field) for each in buckets) for field in ("completed", "failed", "retried")]


def test_history_outlives_the_workers_that_wrote_it(project, store_url):
    monitored = project.load("monitored", store_url)
    for _ in range(2):
        monitored.add.delay_many([(1, 2)] * 20)
        monitored.fail.delay()
        monitored.flaky.delay()
        monitored.app.queue("letters").add("post", "good")
        assert project.worker("--burst", "-c", 1).wait() == 0

    with open_app(store_url) as app:
        for seconds in (600, 86_400, 7 * 86_400):
            assert totals(app, seconds) == [44, 2, 2]
        assert totals(app, queue="letters") == [2, 0, 0]
        starts = [each.at for each in history(app, 600)]
    assert starts == list(range(starts[0], starts[0] + 610, 10))


def test_a_running_worker_writes_means_and_a_delay_is_no_wait(sqlite_url):
    with Chervil(store=sqlite_url, worker_lease=1) as app:
        app.queue("late").add("job")
        due = app.queue("due").add("job", delay=1)
        wait_until(lambda: app.client.store.tick(15) or app.job(due.id).state == "waiting")
        with Worker([app.queue("late"), app.queue("due")], lambda job: time.sleep(0.05), concurrency=2):
            wait_until(lambda: totals(app) == [2, 0, 0])
        late, due = (max(each.wait_seconds for each in history(app, 60, name)) for name in ("late", "due"))
        assert late >= 1
        assert due < late - 0.5
        assert max(each.run_seconds for each in history(app, 60)) >= 0.05


def test_pulled_jobs_count(sqlite_url):
    with Chervil(store=sqlite_url) as app:
        app.queue("q").add("job")
        app.queue("q").pull().ack()
        app.close()
        assert totals(app) == [1, 0, 0]


def test_workers_that_collide_lose_no_count(store_url):
    with Chervil(store=store_url) as app:

        def work(_):
            meter = Meter(["q"], app.client.published)
            recorder = HistoryRecorder(app.client.store, meter)
            for _ in range(5):
                meter.settled(
                    [Outcome("mine", 1, OutcomeKind.COMPLETE), Outcome("not", 1, OutcomeKind.FAIL)], ["not"]
                )
                recorder.finish()
            return recorder

        with ThreadPoolExecutor(8) as pool:
            recorders = list(pool.map(work, range(8)))
        for recorder in recorders:
            recorder.finish()
        assert totals(app) == totals(app, queue="q") == [40, 0, 0]
