import asyncio
from datetime import timedelta

import pytest

from chervil import Celery, Chervil, chord, current_app, signals
from chervil.contrib import testing
from chervil.contrib.testing import Sandbox
from chervil.utils import units


@pytest.fixture
def chervil_app():
    return Chervil("shop", task_always_eager=True, set_as_current=False)


@pytest.fixture
def add(chervil_app):
    return chervil_app.task(lambda x, y: x + y, name="add")


def test_jobs_wait_to_be_looked_at(chervil_sandbox, add):
    result = add.apply_async((1,), {"y": 2}, queue="sums")

    assert chervil_sandbox.assert_enqueued(add, 1, y=2).queue == "sums"
    chervil_sandbox.assert_not_enqueued(add, 1, y=3)
    with pytest.raises(
        AssertionError, match=r"Expected one add\(5\), but found 0. Enqueued:\n  add\(1, y=2\)"
    ):
        chervil_sandbox.assert_enqueued("add", 5)
    with pytest.raises(AssertionError, match="Expected no add"):
        chervil_sandbox.assert_not_enqueued(add)

    assert chervil_sandbox.run_until_idle(["other"]) == 0
    assert chervil_sandbox.run_until_idle() == 1
    assert (result.get(0), chervil_sandbox.enqueued()) == (3, [])


def test_workflows_coroutines_and_handlers_run_and_pull_queues_are_left(chervil_sandbox, chervil_app, add):
    @chervil_app.task
    async def total(numbers):
        return await (await add.adelay(sum(numbers), 100)).aget(timeout=10)

    chervil_app.queue("emails").process(lambda job: job.data.upper())
    result = chord([add.s(1, 1), add.s(2, 2)], total.s()).delay()
    email, pulled = (chervil_app.queue(name).add("hello", "ada") for name in ("emails", "pulled"))

    chervil_sandbox.run_until_idle()
    assert (result.get(0), email.finished(0)) == (106, "ADA")
    assert [job.id for job in chervil_sandbox.enqueued()] == [pulled.id]


def test_retries_wait_for_the_clock_and_the_last_error_is_raised(chervil_sandbox, chervil_app):
    @chervil_app.task(autoretry_for=(OSError,), retry_backoff=60, retry_jitter=False, max_retries=3)
    def fetch():
        raise OSError("down")

    fetch.delay()
    assert chervil_sandbox.run_until_idle() == 1
    chervil_sandbox.advance(50)
    assert chervil_sandbox.run_until_idle() == 0
    assert chervil_sandbox.run_for(140) == 2
    with pytest.raises(OSError, match="down"):
        chervil_sandbox.run_for(timedelta(hours=1))

    fetch.delay()
    assert chervil_sandbox.run_for(timedelta(hours=1), propagate=False) == 4
    assert len(list(chervil_app.dead_letters())) == 2


def test_expiry_etas_and_rates_follow_the_clock(chervil_sandbox, chervil_app, add):
    stale = add.apply_async((1, 1), expires=60)
    chervil_sandbox.advance(timedelta(days=1))
    fresh = add.apply_async((1, 1), expires=60)
    later = add.apply_async((1, 1), eta=chervil_sandbox.now + timedelta(hours=1))
    chervil_sandbox.run_until_idle()
    assert [each.state for each in (stale, fresh, later)] == ["REVOKED", "SUCCESS", "PENDING"]

    chervil_app.task(lambda: None, name="slow", rate_limit="1/m").delay_many([()] * 5)
    assert chervil_sandbox.run_for(150) == 3


def test_schedules_fire_at_each_tick_that_is_lived_through(chervil_sandbox, chervil_app, add):
    chervil_app.add_periodic_task(timedelta(hours=1), add.s(1, 1))
    assert chervil_sandbox.run_for(timedelta(hours=2)) == 0
    chervil_sandbox.start_schedules()
    assert chervil_sandbox.run_for(timedelta(days=1, minutes=1)) == 24
    chervil_sandbox.advance(timedelta(days=1))  # as an outage would
    assert chervil_sandbox.run_until_idle() == 1


def test_a_task_that_loops_fails_the_test(chervil_sandbox, chervil_app, monkeypatch):
    monkeypatch.setattr(testing, "MAX_ATTEMPTS", 20)
    again = chervil_app.task(lambda: again.delay().id, name="again")
    again.delay()
    with pytest.raises(AssertionError, match="Not idle after 20"):
        chervil_sandbox.run_until_idle()


def test_start_up_receivers_share_the_loop_of_the_tasks(chervil_sandbox, chervil_app, request):
    loops = []

    async def note_loop(**_):
        loops.append(asyncio.get_running_loop())

    signals.worker_process_init.connect(note_loop)
    request.addfinalizer(lambda: signals.worker_process_init.disconnect(note_loop))
    chervil_app.task(note_loop).delay()
    chervil_sandbox.run_until_idle()
    assert loops == [loops[0]] * 2


def test_the_app_is_cut_off_from_its_servers_and_then_restored(sqlite_url):
    before = Chervil("before")
    app = Celery(store=sqlite_url, backend="no-such://", set_as_current=False)
    with Sandbox(app) as inside:
        inside.advance(3600)
        app.send_task("report", priority=3)
        assert (current_app, len(inside.enqueued())) == (app, 1)
    assert (current_app, units.clock_offset, app.conf.result_backend) == (before, 0, "no-such://")
    with app:
        assert (app.client.store.location, app.counts()) == (sqlite_url, {})
