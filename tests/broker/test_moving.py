"""The way across to a store and back, dead letters, and what only a store can do."""

import sqlite3
import time
from contextlib import closing

import pytest

from chervil.beat.scheduler import Scheduler
from chervil.exceptions import InvalidOption, StoreUnavailable
from tests.support.waiting import wait_until

PATIENCE = 30


def test_one_worker_drains_the_broker_while_new_jobs_go_to_the_store(fleet, server, new_store_url, caplog):
    store = new_store_url("redis" if "redis" in server.url else "postgres")
    theirs, both = fleet.producer("celery"), fleet.producer(store=store)
    backlog = [theirs.add.delay(n, 0) for n in range(20)]
    chord = theirs.chord([theirs.add.s(1, 1), theirs.flaky.s(1)], theirs.total.s()).delay()
    new = [both.add.delay(n, 100) for n in range(20)]
    assert caplog.text.count("no worker has ever served") == 1
    worker = fleet.worker(store=store)
    assert [each.get(timeout=PATIENCE) for each in (*backlog, chord)] == [*range(20), 3]
    assert [each.get(timeout=PATIENCE) for each in new] == list(range(100, 120))
    assert both.app.AsyncResult(backlog[5].id).get(timeout=PATIENCE) == 5
    assert (both.app.job(backlog[5].id), both.app.job(new[5].id).state) == (None, "completed")
    assert worker.stop() == 0
    fleet.producer(store=store, store_timeout=9).add.delay(1, 1)
    assert caplog.text.count("no worker has ever served") == 1


def test_waiting_and_delayed_jobs_are_handed_back_to_celery(fleet, sqlite_url):
    both, theirs = fleet.producer(store=sqlite_url), fleet.producer("celery")
    due = time.time() + 1
    ids = [both.add.delay(1, 2).id, both.mark.apply_async(("later",), countdown=1).id]
    keyed = both.add.apply_async((1, 1), unique_key="k")
    status, output = fleet.command("broker", "hand-back", store=sqlite_url)
    assert (status, "Handed 2 jobs" in output, keyed.id in output) == (1, True, True), output
    assert [job.id for job in both.app.jobs()] == [keyed.id]
    fleet.worker(library="celery")
    assert [theirs.app.AsyncResult(each).get(timeout=PATIENCE) for each in ids] == [3, "later"]
    assert fleet.ledger("start")[0].at >= due - 0.01


def test_dead_letters_are_listed_and_replayed(fleet):
    t, strict = fleet.producer(), fleet.worker()
    results = [t.add.apply_async((n, 1), serializer="msgpack") for n in range(3)]
    wait_until(lambda: t.app.client.broker.transport.size(f"{fleet.queue}.dead") == 3)
    strict.stop()
    _, listing = fleet.command("broker", "dead")
    assert all(each.id in listing for each in results)
    assert listing.count("tasks.add") == listing.count("ContentDisallowed") == 3
    fleet.worker(accept_content=["safe"])
    assert fleet.command("broker", "replay", results[1].id) == (0, "Replayed 1.\n")
    assert results[1].get(timeout=PATIENCE) == 2
    assert fleet.command("broker", "replay", "--all") == (0, "Replayed 2.\n")
    assert [each.get(timeout=PATIENCE) for each in results] == [1, 2, 3]


def test_a_rate_limit_paces_one_worker(fleet):
    fleet.worker()
    sent_at = time.time()
    fleet.producer().paced.delay_many([(n,) for n in range(8)]).get(timeout=PATIENCE)
    assert fleet.ledger("start")[-1].at - sent_at >= 0.7


def test_beat_sends_messages_that_celery_runs(new_fleet, tmp_path):
    schedule = {"often": {"task": "tasks.mark", "args": ["tick"], "schedule": 0.2}}
    fleet = new_fleet()
    fleet.launch("chervil", "beat", "-s", tmp_path / "beat", beat_schedule=schedule)
    fleet.worker(library="celery")
    fleet.wait_for("end", "tick", count=3)


def test_an_outage_repeats_no_tick_that_the_broker_took(new_fleet, tmp_path):
    schedule = {name: {"task": "tasks.mark", "args": [name], "schedule": 3_600} for name in "ab"}
    fleet = new_fleet(beat_schedule=schedule, beat_schedule_filename=str(tmp_path / "beat"))
    app, sent = fleet.producer().app, []

    def send(entry, job_id, tick):
        sent.append(entry.name)
        if len(sent) == 2:
            raise StoreUnavailable("down")
        return []

    with closing(app.client.schedule_store()) as store:
        scheduler = Scheduler(app, send=send, store=store)
        scheduler.step()
        later = store.now() + 3_601
        store.now = lambda: later
        with pytest.raises(StoreUnavailable):
            scheduler.step()
        scheduler.step()
    assert sent == ["a", "b", "b"]


@pytest.mark.parametrize(
    "use",
    [
        lambda t: t.add.apply_async((1, 1), unique_key="k"),
        lambda t: t.add.apply_async((1, 1), group_key="k"),
        lambda t: t.add.delay_many([(1, 1)], lifo=True),
        lambda t: (t.add.s(1, 1) | t.add.s(1).set(tags=["a"])).delay(),
        lambda t: t.app.job("id"),
        lambda t: t.app.counts(),
        lambda t: t.app.queue("emails").add("welcome", {}),
    ],
)
def test_what_needs_a_record_says_so_and_sends_nothing(new_fleet, use):
    fleet = new_fleet()
    t = fleet.producer()
    with pytest.raises(InvalidOption, match="store="):
        use(t)
    assert not any(map(t.app.client.broker.transport.size, (fleet.queue, "emails")))


def test_a_transaction_is_refused_also_after_a_call_that_was_otherwise_alike(new_fleet):
    fleet = new_fleet()
    t = fleet.producer()
    t.add.apply_async((1, 1), queue=fleet.queue)
    with closing(sqlite3.connect(":memory:")) as connection, pytest.raises(InvalidOption, match="store="):
        t.add.apply_async((1, 1), queue=fleet.queue, connection=connection)
    assert t.app.client.broker.transport.size(fleet.queue) == 1
