"""A lease that has run out is taken back even if every tick comes after a silence."""

import pytest

from chervil.store.records import State
from tests.support.stores import LONG, SHORT, TICK_LEASE, job, record, start, states, wait_past


@pytest.fixture
def lapsed(store):
    """A job whose lease one lone tick has found to have run out, a lease ago."""
    claimed = start(store, job("a"), lease=SHORT)
    wait_past(store, SHORT)
    store.tick(TICK_LEASE)
    assert states(store, "a") == [State.ACTIVE]
    wait_past(store, TICK_LEASE)
    return claimed


def test_the_second_lone_tick_takes_a_lease_back(store, lapsed):
    assert store.has_lapsed(["other", "q"])
    assert not store.has_lapsed(["other"])
    store.tick(TICK_LEASE)
    assert (record(store, "a").state, record(store, "a").losses) == (State.WAITING, 1)
    assert not store.has_lapsed(["q"])


def test_a_renewal_earns_a_new_grace(store, lapsed):
    assert store.renew({"a": lapsed.token}, SHORT) == {}
    wait_past(store, TICK_LEASE)
    assert not store.tick(TICK_LEASE)
    assert store.renew({"a": lapsed.token}, LONG) == {}
    assert not store.has_lapsed(["q"])


def test_a_caller_that_saw_an_outage_gives_the_holder_more_time(store, lapsed):
    store.tick(TICK_LEASE, saw_outage=True)
    assert store.renew({"a": lapsed.token}, LONG) == {}
