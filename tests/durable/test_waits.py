"""Sleeps and signals, in a task and in a canvas."""

import asyncio
import time
from contextlib import closing
from dataclasses import make_dataclass

import pytest

from chervil import Worker, group, signals, wait_for
from chervil.exceptions import InvalidOption, SignalRefused, TimeoutError, WaitTimeout
from chervil.store.records import MAX_OVERSLEEP
from tests.store.sql.test_transactions import async_transaction, connect

DAY = 86_400


@pytest.fixture
def ask(app):
    @app.task(bind=True, name="ask")
    def ask(self, count=1, timeout=None):
        return [self.wait_for("approval", timeout) for _ in range(count)]

    return ask


@pytest.fixture
def add(app):
    return app.task(name="add")(lambda x, y: x + y)


@pytest.fixture(params=["stored", "eager"])
def settle(request, app, work):
    """Runs what is due, in each of the two modes."""
    app.conf.task_always_eager = request.param == "eager"
    return work


def test_signals_are_taken_in_order_whenever_they_come(app, ask, work, store_kind):
    result = ask.delay(3)
    result.signal("approval", "early")
    work()
    job = app.job(result.id)
    assert (job.state, job.waits_for, job.due_at) == ("delayed", [("signal", "approval")], None)
    assert not job.promote()
    job.signal("approval", "second")
    asyncio.run(result.asignal("approval", "third"))
    work()
    assert result.get(0) == ["early", "second", "third"]
    with pytest.raises(SignalRefused, match="has ended"):
        result.signal("approval")
    with pytest.raises(SignalRefused, match="no job nobody"):
        app.AsyncResult("nobody").signal("approval")


def test_a_signal_at_the_moment_of_parking_is_not_missed(app, work, store_kind):
    @app.task(bind=True)
    def ask(self):
        try:
            return self.wait_for("approval")
        except BaseException:
            app.job(self.request.id).signal("approval", "just in time")
            raise

    result = ask.delay()
    work()
    assert result.get(0) == "just in time"


def test_a_timeout_is_replayed_and_a_late_signal_is_left_for_the_next_wait(app, sandbox):
    @app.task(bind=True)
    def ask(self):
        try:
            return self.wait_for("approval", timeout=DAY)
        except WaitTimeout:
            self.sleep("cool-off", DAY)
            return "late", self.wait_for("approval", timeout=0)

    result = ask.apply_async(expires=60)
    sandbox.run_until_idle()
    sandbox.advance(DAY + 1)
    result.signal("approval", "yes")
    sandbox.run_for(DAY - 1)
    assert app.job(result.id).waits_for == [("sleep", "cool-off")]
    sandbox.run_for(2)
    assert result.get() == ["late", "yes"]


def test_a_job_that_timed_out_waits_anew_when_it_is_retried(app, ask, sandbox):
    result = ask.delay(timeout=DAY)
    with pytest.raises(WaitTimeout, match="'approval' did not come within 1 d"):
        sandbox.run_for(DAY + 1)
    app.job(result.id).retry()
    sandbox.run_for(DAY - 1)
    result.signal("approval", "yes")
    sandbox.run_until_idle()
    assert result.get() == ["yes"]


def test_a_retry_from_an_earlier_step_needs_a_new_approval(app, work):
    @app.task(bind=True)
    def ask(self):
        self.step("draft", str)
        if self.wait_for("approval") == "first":
            raise ValueError("no tea")

    job = app.job(ask.delay().id)
    job.signal("approval", "first")
    work()
    job.retry(from_step="draft")
    work()
    assert job.refresh()
    assert job.waits_for == [("signal", "approval")]


def test_the_first_of_two_waits_can_win(app, sandbox):
    @app.task(bind=True)
    async def ask(self):
        waits = [asyncio.create_task(self.await_for(name)) for name in ("yes", "no")]
        [first], rest = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for each in rest:
            each.cancel()
        await asyncio.gather(*rest, return_exceptions=True)
        return first.result()

    result = ask.delay()
    sandbox.run_until_idle()
    assert sorted(app.job(result.id).waits_for) == [("signal", "no"), ("signal", "yes")]
    result.signal("no", "too dear")
    sandbox.run_until_idle()
    assert result.get() == "too dear"


def test_a_stream_and_a_name_carry_on(app, settle):
    @app.task(bind=True, name="writer")
    def writer(self, depth):
        self.emit(f"before {depth}")
        self.emit(self.wait_for("word"))
        if depth:
            raise self.replace(writer.s(depth - 1))
        return "done"

    result = writer.delay(2)
    settle()
    result.signal("word", "a")
    result.signal("word", "b")  # which the first job does not take
    settle()
    assert result.name == "writer"
    result.signal("word", "c")
    settle()
    chunks = [each.data for each in result.stream(timeout=0)]
    assert chunks == ["before 2", "a", "before 1", "b", "before 0", "c"]
    assert (result.get(0), result.name) == ("done", "writer")


def test_a_signal_at_the_moment_of_a_replacement_reaches_it_once(app, ask, work):
    @app.task(bind=True)
    def outer(self):
        raise self.replace(ask.s(3))

    def before_its_outcome_is_stored(task_id, **_):
        app.job(task_id).signal("approval", "just after")

    result = outer.delay()
    result.signal("approval", "early")
    signals.task_postrun.connect(before_its_outcome_is_stored, sender=outer)
    try:
        work()
    finally:
        signals.task_postrun.disconnect(before_its_outcome_is_stored, sender=outer)
    result.signal("approval", "late")
    work()
    assert result.get(0) == ["early", "just after", "late"]


def test_a_dataclass_is_sent_as_plain_data(ask, settle):
    result = ask.delay()
    result.signal("approval", make_dataclass("Decision", ["reviewer"])("Ada"))
    settle()
    assert result.get(0) == [{"reviewer": "Ada"}]


def test_each_wait_for_step_takes_one_signal(app, add, settle):
    flow = add.s(1, 2) | wait_for("approval") | add.s(1) | wait_for("approval", with_signal=True)
    result = flow.delay()
    result.signal("approval", "first")
    settle()
    assert result.state == "PENDING"
    result.signal("approval", "second")
    with pytest.raises(SignalRefused):
        result.signal("approval", "third")
    settle()
    assert result.get(0) == [4, "second"]


def test_a_workflows_signal_reaches_the_tasks_in_it(app, ask, add, work):
    result = (group(ask.s(), ask.s()) | add.s([])).delay()
    work()
    result.parent.results[0].signal("approval", "own")
    work()
    asyncio.run(result.workflow.asignal("approval", "shared"))
    work()
    assert result.get(0) == [["own"], ["shared"]]


def test_an_eager_caller_that_waits_runs_the_timeouts_out(app, ask, add):
    with pytest.raises(WaitTimeout):
        ask.apply((1, DAY)).get()
    with pytest.raises(WaitTimeout):
        (wait_for("approval", DAY) | add.s(1)).apply().get()
    with pytest.raises(TimeoutError, match="signal"):
        ask.apply().get()


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
def test_a_signal_follows_the_callers_transaction(app, ask, work, store_kind):
    parked = ask.delay(2)
    work()
    with closing(connect(app.conf.store_url)) as connection:
        parked.signal("approval", "undone", connection=connection)
        connection.rollback()
        new = ask.apply_async(connection=connection, tags="new")
        for result, value in ((new, "new"), (parked, 1), (parked, 2)):
            result.signal("approval", value, connection=connection)
        assert app.job(parked.id).waits_for
        connection.commit()
    work()
    assert (parked.get(0), new.get(0)) == ([1, 2], ["new"])
    assert app.counts() == {app.conf.task_default_queue: {"completed": 2}}


@pytest.mark.parametrize(
    ("store_kind", "library"),
    [("postgres", "asyncpg"), ("postgres", "session+asyncpg"), ("sqlite", "session+aiosqlite")],
)
def test_a_signal_follows_an_asynchronous_transaction(app, ask, work, store_kind, library):
    async def send(ending):
        async with async_transaction(library, app.conf.store_url) as (connection, transaction):
            await result.asignal("approval", ending, connection=connection)
            await getattr(transaction, ending)()

    result = ask.delay()
    work()
    asyncio.run(send("rollback"))
    asyncio.run(send("commit"))
    work()
    assert result.get(0) == ["commit"]


def test_one_job_of_a_batch_parks_and_the_others_lose_nothing(app):
    queue = app.queue("work")
    asking, other = queue.add_bulk([("ask", True), ("other", False)], max_attempts=1)
    with Worker(queue, lambda jobs: [job.data and job.wait_for("approval") for job in jobs], batch_size=2):
        assert other.finished(20) is False
        asking.signal("approval", "yes")
        assert asking.finished(20) == "yes"


def test_a_pulled_job_has_steps_and_cannot_park(app):
    queue, calls = app.queue("work"), []
    queue.add("job")
    for _ in range(2):
        job = queue.pull()
        job.step("call", calls.append, 1)
        with pytest.raises(InvalidOption, match="release"):
            job.sleep("nap", 1)
        job.release()
    assert calls == [1]


def test_a_leap_of_the_stores_clock_while_a_job_parks_counts_towards_its_sleep(app, work):
    @app.task(bind=True)
    def nap(self):
        try:
            self.sleep("nap", 600)
        finally:
            app.client.store.clock = lambda: time.time() + 3600

    result = nap.delay()
    work()
    assert app.client.records([result.id])[0].due_at <= app.client.store.now() + MAX_OVERSLEEP
