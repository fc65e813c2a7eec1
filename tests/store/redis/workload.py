"""Work that touches every kind of key, for showing that a store is sound in some setting."""

from contextlib import closing

from chervil.store.records import Query, State, Unique
from tests.support.stores import add, drain, find_all, ids, job, keep_up, numbered
from tests.support.waiting import wait_until

QUEUES = ("q", "r")


def add_mixed_jobs(store, name):
    """Adds priorities, a line, a key, a long payload and a chord across two queues. Returns the ids."""
    members = [
        job(f"{name}-member{number}", queue=QUEUES[number % 2], priority=number, workflow=name)
        for number in range(6)
    ]
    jobs = [
        *members,
        job(f"{name}-body", parents=ids(members), workflow=name),
        *numbered(f"{name}-grouped", 3, group_key="customer"),
        job(f"{name}-keyed", unique=Unique(name), tags=("red",), payload=bytes(5_000)),
    ]
    add(store, *jobs)
    return ids(jobs)


def assert_works(store, name="trial"):
    with closing(store.listen("work")) as listener:
        added = add_mixed_jobs(store, name)
        wait_until(lambda: listener.read().queues, message="a hint")
    assert sorted(drain(store, queues=QUEUES)) == sorted(added)
    keep_up(store)
    assert set(added) <= set(ids(find_all(store, Query(state=State.COMPLETED))))
