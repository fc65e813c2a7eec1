"""Concurrent calls of threads and coroutines share a trip to the store, and each keeps its own answer."""

import asyncio
import fcntl
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chervil import Chervil, Queue
from chervil.client import batcher
from chervil.exceptions import InvalidOption, LeaseLost
from chervil.store.records import State
from chervil.store.sql.sqlite import database
from tests.support.stores import job
from tests.support.waiting import wait_until


class Gate:
    """Records the batches of one verb of a real store, and holds the first until it is opened."""

    def __init__(self, app, verb):
        self.batches, self.threads, self.opened = [], [], threading.Event()
        self._call = getattr(app.client.store, verb)
        setattr(app.client.store, verb, self)

    def __call__(self, items, *rest):
        if items:
            self.batches.append(items)
            self.threads.append(threading.current_thread())
            if len(self.batches) == 1:
                # Polled, since Python sleeps through a signal that comes just as a long wait begins.
                wait_until(self.opened.is_set, 30)
        return self._call(items, *rest)

    def run(self, waiting_in, first, *others):
        """Makes `others` while `first` is on its way, and gives the futures of all."""
        with ThreadPoolExecutor(1 + len(others)) as threads:
            futures = [threads.submit(first)]
            wait_until(lambda: self.batches)
            for count, call in enumerate(others, 1):
                futures.append(threads.submit(call))
                wait_until(lambda count=count: len(waiting_in._calls) == count)
            self.opened.set()
        return futures


@pytest.fixture(autouse=True)
def never_overdue(monkeypatch):
    monkeypatch.setattr(batcher, "OVERDUE_SECONDS", 60.0)


@pytest.fixture
def app(store_url):
    with Chervil("trips", store=store_url) as app:
        yield app


@pytest.fixture
def local(sqlite_url):
    with Chervil("trips", store=sqlite_url) as app:
        yield app


def adding(app, job_id, **fields):
    return lambda: app.client.add([job(job_id, **fields)])


def stored(app, *ids):
    return [each is not None for each in app.client.store.get(ids)]


def test_threads_and_coroutines_add_in_one_batch(app):
    gate = Gate(app, "add")
    calls = [adding(app, "a"), adding(app, "b"), adding(app, "a")]
    futures = gate.run(app.client._adds, *calls, lambda: asyncio.run(app.client.aadd([job("c"), job("b")])))
    assert [each.result() for each in futures] == [{}, {}, {0: "a"}, {1: "b"}]
    assert list(map(len, gate.batches)) == [1, 4]
    assert stored(app, "a", "b", "c") == [True] * 3
    assert app.client.published.counts == {"q": 3}


@pytest.mark.parametrize(("seconds", "goes_alone"), [(60.0, False), (0.0, True)])
def test_the_first_of_a_returning_crowd_makes_no_trip_of_its_own(local, monkeypatch, seconds, goes_alone):
    monkeypatch.setattr(batcher, "_CROWD_SECONDS", seconds)
    gate = Gate(local, "add")
    gate.run(local.client._adds, *(adding(local, name) for name in "abcde"))
    wait_until(lambda: not local.client._adds._overdue_at)
    adding(local, "f")()
    assert (gate.threads[-1] is threading.current_thread()) == goes_alone


def test_reads_share_a_batch(app):
    app.client.add([job("a"), job("b")])
    gate, read = Gate(app, "get"), app.client.records
    futures = gate.run(app.client._reads, *(lambda ids=ids: read(ids) for ids in ("a", "bxa", "x", "b")))
    found = [[record and record.id for record in each.result()] for each in futures]
    assert found == [["a"], ["b", None, "a"], [None], ["b"]]
    assert list(map(len, gate.batches)) == [1, 5]


def test_reports_share_a_batch_and_only_the_stale_one_fails(app):
    queue = Queue(app, "q")
    for number in range(3):
        queue.add("work", number)
    a, b, stale = [queue.pull() for _ in range(3)]
    app.client.store.settle([stale.completed(None)])
    gate = Gate(app, "report_many")
    calls = lambda: a.log("1"), lambda: b.progress(2), lambda: stale.emit(3), lambda: a.log("4")
    futures = gate.run(app.client.reporter._batcher, *calls, lambda: a.log("5"))
    assert [type(each.exception()) is LeaseLost for each in futures] == [False, False, True, False, False]
    assert list(map(len, gate.batches)) == [1, 3, 1]
    assert [line.data for line in app.job(a.id).logs()] == ["1", "4", "5"]
    assert app.job(b.id).last_progress == 2


def test_acknowledgements_share_a_batch(app):
    queue = Queue(app, "q")
    for number in range(4):
        queue.add("work", number)
    jobs, gate = [queue.pull() for _ in range(4)], Gate(app, "settle")
    futures = gate.run(jobs[0].custodian._batcher, *(each.ack for each in jobs))
    assert [each.exception() for each in futures] == [None] * 4
    assert list(map(len, gate.batches)) == [1, 3]
    assert app.client.store.count("q") == {"q": {State.COMPLETED: 4}}


def test_a_refused_job_fails_no_other(new_store_url):
    with Chervil("trips", store=new_store_url("postgres")) as app:
        calls = adding(app, "a"), adding(app, "b"), adding(app, "c", queue="nul\0"), adding(app, "d")
        futures = Gate(app, "add").run(app.client._adds, *calls)
        assert [type(each.exception()) is InvalidOption for each in futures] == [False, False, True, False]
        assert stored(app, *"abcd") == [True, True, False, True]


def test_calls_join_a_batch_that_waits_for_its_turn_on_sqlite(local, monkeypatch):
    monkeypatch.setattr(database, "_TURN_PATIENCE", 60.0)
    local.client.now()
    gate, waiting = Gate(local, "add"), local.client._adds._calls
    gate.opened.set()
    with open(f"{local.client.store._database.path}-wal") as log, ThreadPoolExecutor(3) as threads:
        fcntl.flock(log, fcntl.LOCK_EX)
        futures = [threads.submit(asyncio.run, local.client.aadd([job("a")]))]
        wait_until(lambda: local.client._adds._overdue_at)
        futures += [threads.submit(adding(local, job_id)) for job_id in "bc"]
        wait_until(lambda: len(waiting) == 3)
        fcntl.flock(log, fcntl.LOCK_UN)
        assert [each.result() for each in futures] == [{}] * 3
        assert list(map(len, gate.batches)) == [3]
        with local.client.store.turn(), pytest.raises(BlockingIOError):
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a turn that nothing used has ended too


def test_a_lone_caller_makes_its_own_trips_even_after_a_batch(local):
    gate = Gate(local, "add")
    gate.run(local.client._adds, adding(local, "a"), adding(local, "b"))
    for job_id in "cd":
        adding(local, job_id)()
    assert gate.threads[2:] == [threading.current_thread()] * 2


def test_a_large_job_holds_up_no_other(local):
    gate = Gate(local, "add")
    with ThreadPoolExecutor() as threads:
        threads.submit(adding(local, "large", payload=bytes(batcher.LARGE_BYTES + 1)))
        wait_until(lambda: gate.batches)
        adding(local, "small")()
        assert stored(local, "large", "small") == [False, True]
        gate.opened.set()


@pytest.mark.parametrize("is_awaited", [False, True])
def test_calls_go_past_a_trip_that_is_stuck(local, monkeypatch, is_awaited):
    monkeypatch.setattr(batcher, "OVERDUE_SECONDS", 0.2)
    gate = Gate(local, "add")
    with ThreadPoolExecutor() as threads:
        threads.submit(asyncio.run, local.client.aadd([job("stuck")]))
        wait_until(lambda: gate.batches)
        asyncio.run(local.client.aadd([job("b")])) if is_awaited else adding(local, "b")()
        assert stored(local, "stuck", "b") == [False, True]
        gate.opened.set()


def interrupt_once(condition):
    def interrupt():
        wait_until(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()


def test_ctrl_c_in_the_leader_fails_no_follower(local):
    gate = Gate(local, "add")
    with ThreadPoolExecutor() as threads:
        follower = threads.submit(lambda: wait_until(lambda: gate.batches) and adding(local, "b")())
        interrupt_once(lambda: local.client._adds._calls)
        with pytest.raises(KeyboardInterrupt):
            adding(local, "a")()
        assert follower.result(30) == {}
    assert stored(local, "a", "b") == [False, True]


def test_a_signal_handler_does_not_wait_for_the_call_that_it_interrupted(local):
    gate = Gate(local, "add")
    before = signal.signal(signal.SIGINT, lambda *_: (adding(local, "b")(), gate.opened.set()))
    try:
        interrupt_once(lambda: gate.batches)
        adding(local, "a")()
    finally:
        signal.signal(signal.SIGINT, before)
    assert gate.threads == [threading.current_thread()] * 2
    assert stored(local, "a", "b") == [True, True]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_neither_sends_nor_waits_for_its_parents_calls(local):
    gate = Gate(local, "add")
    with ThreadPoolExecutor() as threads:
        threads.submit(adding(local, "a"))
        wait_until(lambda: gate.batches)
        threads.submit(adding(local, "b"))
        wait_until(lambda: local.client._adds._calls)
        if (child := os.fork()) == 0:
            try:
                adding(local, "c")()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert stored(local, *"abc") == [False, False, True]
        gate.opened.set()


GREEN = """
import sys
{patch}
from chervil import Chervil
app = Chervil("trips", store=sys.argv[1])
trips, add = [], app.client.store.add
app.client.store.add = lambda jobs, *rest: trips.append(len(jobs)) or add(jobs, *rest)
list(Pool(20).imap(lambda number: app.send_task("work", (number,)), range(200)))
print(len(trips), sum(app.client.store.count()[app.conf.task_default_queue].values()))
"""
PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all(); from gevent.pool import Pool",
    "eventlet": "import eventlet; eventlet.monkey_patch(os=False); Pool = eventlet.GreenPool",
}


@pytest.mark.parametrize("library", PATCHES)
def test_green_threads_share_trips(new_store_url, library):
    command = [sys.executable, "-c", GREEN.format(patch=PATCHES[library]), new_store_url("redis")]
    trips, jobs = map(int, subprocess.check_output(command, timeout=60).split())
    assert jobs == 200
    assert trips < 150
