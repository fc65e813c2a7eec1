"""A listener is woken when there is a reason to look at the store. PgBouncer cannot carry these."""

import select
from contextlib import ExitStack, closing

import pytest

from chervil.store import open_store
from chervil.store.records import (
    MAX_BATCH_JOBS,
    Cancel,
    Delete,
    Entry,
    Limits,
    OutcomeKind,
    Reschedule,
    Revive,
    Scope,
    State,
    Swap,
)
from tests.support.stores import (
    LONG,
    SHORT,
    add,
    claim,
    job,
    numbered,
    record,
    run,
    settle,
    start,
    tick_until,
)
from tests.support.waiting import wait_until

QUEUE = Scope("queue", "q")


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def store_kind(request):
    return request.param


@pytest.fixture
def other_client(store_url):
    with closing(open_store(store_url)) as client:
        yield client


@pytest.fixture
def listen(other_client):
    with ExitStack() as stack:
        yield lambda topic: stack.enter_context(closing(other_client.listen(topic)))


def hear(listener, is_awaited):
    """Reads only when the descriptor is readable, as a sleeping worker would."""

    def heard():
        if select.select([listener], [], [], 0)[0]:
            hints = listener.read()
            return (hints.anything or is_awaited(hints)) and hints
        return None

    return wait_until(heard, timeout=10, message="a hint")


def hear_of_work(listener, queue="q"):
    hear(listener, lambda hints: queue in hints.queues)


@pytest.mark.parametrize("delay", [0, LONG])
@pytest.mark.parametrize("queue", ["q", "a b,c:d\né"])
def test_a_new_job_wakes_every_worker(store, listen, delay, queue):
    listeners = [listen("work"), listen("work")]
    add(store, job("a", queue=queue, delay=delay))
    for listener in listeners:
        hear_of_work(listener, queue)


def test_a_worker_that_found_nothing_is_woken_each_time(store, listen):
    listener = listen("work")
    for number in range(5):
        add(store, job(f"j{number}"))
        hear_of_work(listener)
        assert len(claim(store)) == 1


def test_read_does_not_block_and_leaves_the_descriptor_quiet(store, listen):
    listener = listen("work")
    add(store, job("a"))
    hear_of_work(listener)
    wait_until(lambda: listener.read().queues == set() and not select.select([listener], [], [], 0)[0])


@pytest.mark.parametrize("held_by", ["parent", "group", "task", "queue"])
def test_an_ending_that_frees_a_job_wakes_workers(store, listen, held_by):
    links = {"parent": {"parents": ["first"]}, "group": {"group_key": "k"}}.get(held_by, {})
    if not links:
        store.set_limits(QUEUE if held_by == "queue" else Scope("task", "task"), Limits(concurrency=1))
    add(store, job("first", group_key="k"), job("second", **links))
    [first] = claim(store)
    listener = listen("work")
    settle(store, [first])
    hear_of_work(listener)


@pytest.mark.parametrize("verdict", [OutcomeKind.RETRY, OutcomeKind.RELEASE, OutcomeKind.LOSE])
def test_a_job_that_comes_back_wakes_workers(store, listen, verdict):
    claimed, listener = start(store, job("a")), listen("work")
    settle(store, [claimed], verdict)
    hear_of_work(listener)


def test_a_job_that_is_taken_back_wakes_workers(store, listen):
    start(store, job("a"), lease=SHORT)
    listener = listen("work")
    tick_until(store, lambda: record(store, "a").losses)
    hear_of_work(listener)


@pytest.mark.parametrize(("job_id", "change"), [("dead", Revive()), ("delayed", Reschedule(0))])
def test_a_change_that_makes_a_job_ready_wakes_workers(store, listen, job_id, change):
    run(store, job("dead"), OutcomeKind.FAIL)
    add(store, job("delayed", delay=LONG))
    listener = listen("work")
    store.change([job_id], change)
    hear_of_work(listener)


def test_resuming_a_queue_wakes_workers(store, listen):
    store.set_limits(QUEUE, Limits(paused=True))
    add(store, job("a"))
    listener = listen("work")
    store.set_limits(QUEUE, None)
    hear_of_work(listener)


@pytest.mark.parametrize("change", [Cancel(), Cancel(terminate=True), Delete()])
def test_holders_hear_that_there_are_notices(store, listen, change):
    start(store, job("a"))
    listener = listen("work")
    store.change(["a"], change)
    hear(listener, lambda hints: hints.notices)


def test_workers_hear_that_edges_were_left_for_a_tick(store, listen):
    parent = start(store, job("parent"))
    add(store, *numbered("child", MAX_BATCH_JOBS + 1, parents=["parent"]))
    listener = listen("work")
    settle(store, [parent])
    hear(listener, lambda hints: hints.notices)


@pytest.mark.parametrize("watched_while", [State.WAITING, State.ACTIVE])
@pytest.mark.parametrize(
    "how", ["completes", "leaves no record", "fails", "logs", "is cancelled", "is deleted"]
)
def test_a_watcher_hears_when_its_job(store, other_client, listen, how, watched_while):
    add(store, job("a"))
    listener = listen("jobs")
    if watched_while == State.WAITING:
        other_client.get(["a"], watch=True)
    [claimed] = claim(store)
    if watched_while == State.ACTIVE:
        other_client.get(["a"], watch=True)
    match how:
        case "completes" | "leaves no record":
            settle(store, [claimed], result=b"result" if how == "completes" else None)
        case "fails":
            settle(store, [claimed], OutcomeKind.FAIL)
        case "logs":
            store.report("a", claimed.token, None, [Entry("chunk")])
        case _:
            settle(store, [claimed], OutcomeKind.RETRY, delay=LONG)
            listener = listen("jobs")
            store.change(["a"], Cancel() if how == "is cancelled" else Delete())
    sent = hear(listener, lambda hints: "a" in hints.jobs).jobs.get("a")
    if sent is not None and (stored := record(store, "a")):
        assert (sent.state, sent.result) == (stored.state, stored.result)


@pytest.mark.parametrize("fields", [{}, {"delay": SHORT}, {"payload": bytes(5_000)}, {"group_key": "k"}])
def test_a_job_can_be_watched_from_the_start(store, listen, fields):
    listener = listen("jobs")
    add(store, job("a", watched=True, **fields))
    settle(store, wait_until(lambda: claim(store)))
    hear(listener, lambda hints: "a" in hints.jobs)


def test_a_watcher_hears_of_an_ending_that_a_parent_caused(store, other_client, listen):
    add(store, job("parent"), job("a", parents=["parent"]))
    listener = listen("jobs")
    other_client.get(["a"], watch=True)
    settle(store, claim(store), OutcomeKind.FAIL)
    hear(listener, lambda hints: "a" in hints.jobs)


def test_a_queues_log_is_announced(store, listen):
    store.set_limits(QUEUE, Limits(events=True))
    listener = listen("jobs")
    add(store, job("a"))
    hear(listener, lambda hints: "q" in hints.queues)


def test_a_swap_that_asks_for_it_is_announced(store, listen):
    listener = listen("work")
    store.add([], [Swap("quiet", "k", b"1")])
    store.add([], [Swap("loud", "k", b"1", ttl=LONG, notifies=True)])
    heard = hear(listener, lambda hints: hints.queues)
    assert heard.anything or heard.queues == {"loud"}
