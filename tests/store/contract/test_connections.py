"""A store connects on first use, and a broken connection neither loses nor doubles anything."""

import time
from contextlib import closing

import pytest

from chervil.exceptions import StoreUnavailable
from chervil.store import open_store
from chervil.store.protocol import StoreOptions
from chervil.store.records import Outcome, OutcomeKind, State, Swap, Unique
from tests.support.proxy import Proxy
from tests.support.servers import PostgresServer
from tests.support.stores import add, claim, job, record, start, states
from tests.support.waiting import wait_until


@pytest.fixture(params=["redis", "postgres"])
def store_kind(request):
    return request.param


@pytest.fixture
def proxy(request, store_kind):
    with Proxy(request.getfixturevalue(f"{store_kind}_server").port) as proxy:
        yield proxy


@pytest.fixture
def client(proxy, store_url):
    """Reaches `store` through the proxy."""
    with closing(open_store(proxy.url_for(store_url))) as client:
        yield client


def test_an_unreachable_store_is_tried_until_the_timeout_and_names_no_password(proxy, store_url):
    proxy.refuse()
    client = open_store(proxy.url_for(store_url), StoreOptions(timeout=0.5, backoff_max=0.05))
    began = time.monotonic()
    with pytest.raises(StoreUnavailable) as raised:
        add(client, job("a"))
    assert time.monotonic() - began > 0.4
    assert str(proxy.port) in client.location
    assert PostgresServer.password not in f"{client.location} {raised.value}"


def test_a_reset_connection_is_replaced(client, proxy):
    add(client, job("a"))
    proxy.reset()
    add(client, job("b"))
    assert client.count() == {"q": {State.WAITING: 2}}


def test_a_silent_connection_does_not_hang_a_call(store, proxy, store_url):
    add(store, job("a"))
    with closing(open_store(proxy.url_for(store_url), StoreOptions(timeout=1))) as client:

        def answers():
            try:
                return states(client, "a") == [State.WAITING]
            except StoreUnavailable:
                return False

        wait_until(answers)
        proxy.black_hole()
        wait_until(answers)


@pytest.mark.parametrize("links", [{}, {"unique": Unique("key")}], ids=["plain", "unique"])
def test_a_resent_add_knows_its_own_jobs(store, client, proxy, links):
    add(client, job("taken"))
    proxy.swallow_next_reply(containing=b"resent payload")
    assert client.add([job("a", payload=b"resent payload", **links), job("taken")]) == {1: "taken"}
    assert (proxy.swallowed, store.count()) == (1, {"q": {State.WAITING: 2}})


def test_a_resent_add_knows_its_own_swap(store, client, proxy):
    add(client, job("first"))
    proxy.swallow_next_reply(containing=b"resent value")
    assert client.add([job("a")], [Swap("space", "key", b"resent value", checked=True)]) == {}
    assert (proxy.swallowed, store.count()) == (1, {"q": {State.WAITING: 2}})


def test_a_resent_outcome_counts_once(store, client, proxy):
    claimed = start(client, job("a"))
    proxy.swallow_next_reply(containing=b"resent error")
    client.settle([Outcome("a", claimed.token, OutcomeKind.RETRY, b"resent error")])
    assert (proxy.swallowed, record(store, "a").retries, len(claim(store))) == (1, 1, 1)


def test_a_listener_finds_out_that_its_connection_broke(client, proxy):
    with closing(client.listen("work")) as listener:
        proxy.reset()
        with pytest.raises(StoreUnavailable):
            wait_until(lambda: listener.read() is None)
