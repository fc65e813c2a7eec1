"""The shared map is written by compare-and-set, in one commit with any jobs."""

import pytest

from chervil.store.records import Swap, Unique
from tests.support.stores import LONG, SHORT, add, assert_not_before, job, keep_up, states, wait_past
from tests.support.waiting import wait_until


def write(store, key, value, **fields):
    return store.add([], [Swap("space", key, value, **fields)]) is not None


def test_values_are_set_replaced_and_deleted_within_their_space(store):
    store.add(
        [], [Swap("space", "a:b", b"\x00\xff"), Swap("space:a", "b", b"other"), Swap("space", "empty", b"")]
    )
    assert write(store, "gone", b"1")
    assert write(store, "gone", b"2")
    assert store.entries("space", ["gone", "unknown"]) == {"gone": b"2"}
    assert write(store, "gone", None)
    assert store.entries("space") == {"a:b": b"\x00\xff", "empty": b""}
    assert store.entries("space", []) == store.entries("unknown") == {}


@pytest.mark.parametrize("held", [None, b"", b"old"])
def test_a_checked_write_needs_exactly_the_expected_value(store, held):
    write(store, "key", held)
    for expected in {None, b"", b"old", b"other"} - {held}:
        assert not write(store, "key", b"wrong", checked=True, expected=expected)
    assert write(store, "key", b"new", checked=True, expected=held)
    assert store.entries("space") == {"key": b"new"}


def test_a_failed_check_commits_nothing(store):
    jobs = [job("a", unique=Unique("key"))]
    swaps = [Swap("space", "first", b"1"), Swap("space", "second", b"2", checked=True, expected=b"0")]
    assert store.add(jobs, swaps) is None
    assert (store.entries("space"), store.count()) == ({}, {})
    write(store, "second", b"0")
    assert store.add(jobs, swaps) == {}
    assert (store.entries("space"), states(store, "a")) == ({"first": b"1", "second": b"2"}, ["waiting"])


def test_a_job_that_is_turned_away_does_not_stop_the_swaps(store):
    add(store, job("a"))
    assert store.add([job("a")], [Swap("space", "key", b"value")]) == {0: "a"}
    assert store.entries("space") == {"key": b"value"}


def test_an_expired_value_is_absent_with_no_tick(store):
    expiry = store.now() + SHORT
    write(store, "kept", b"value", ttl=LONG)
    write(store, "key", b"value", ttl=SHORT)
    wait_until(lambda: store.entries("space") == {"kept": b"value"})
    assert_not_before(store, expiry)
    assert store.entries("space", ["key"]) == {}
    assert not write(store, "key", b"new", checked=True, expected=b"value")
    assert write(store, "key", b"new", checked=True, expected=None)


@pytest.mark.parametrize("ttl", [None, LONG])
def test_a_write_replaces_the_time_to_live(store, ttl):
    write(store, "key", b"old", ttl=SHORT)
    write(store, "key", b"new", ttl=ttl)
    wait_past(store, SHORT)
    keep_up(store)
    assert store.entries("space") == {"key": b"new"}
