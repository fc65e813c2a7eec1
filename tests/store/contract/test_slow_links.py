"""A call times out when its server is silent, and not because it takes long."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from chervil.exceptions import StoreUnavailable
from chervil.store import open_store
from chervil.store.protocol import StoreOptions
from chervil.store.records import Entry, Outcome, OutcomeKind, State
from tests.support.proxy import Proxy
from tests.support.stores import LONG, add, claim, job, numbered, record, start
from tests.support.waiting import wait_until

BANDWIDTH = 2_000_000
LONG_VALUE = os.urandom(1_500_000)  # on its way for longer than a try may be silent


@pytest.fixture(params=["redis", "postgres"])
def store_kind(request):
    return request.param


@pytest.fixture
def proxy(store_url):
    with Proxy(urlsplit(store_url).port, bandwidth=BANDWIDTH) as proxy:
        yield proxy


@pytest.fixture
def far(store, store_url, proxy):
    """The same store, behind the slow link."""
    store.now()
    with closing(open_store(proxy.url_for(store_url), StoreOptions(timeout=1))) as far:
        yield far


def test_each_call_goes_on_while_its_bytes_move(far):
    add(far, job("long", payload=LONG_VALUE))
    [claimed] = claim(far)
    assert claimed.payload == LONG_VALUE
    assert far.settle([Outcome("long", claimed.token, OutcomeKind.COMPLETE, LONG_VALUE)]) == []
    assert record(far, "long").result == LONG_VALUE


@pytest.fixture
def narrow(store, store_url, proxy):
    """As `far`, with one connection, which a long value holds for longer than the timeout."""
    store.now()
    with closing(open_store(proxy.url_for(store_url), StoreOptions(timeout=1, pool_size=1))) as narrow:
        narrow.now()
        proxy.bandwidth = 800_000
        yield narrow


def test_a_call_waits_its_turn_behind_slow_transfers(narrow):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: add(narrow, job(name, payload=LONG_VALUE)), "ab"))
    assert narrow.count()["q"][State.WAITING] == 2


def test_a_signal_handler_does_not_wait_for_ever_for_the_call_that_it_interrupted(narrow):
    before = signal.signal(signal.SIGUSR1, lambda *_: narrow.count())
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        with pytest.raises(StoreUnavailable, match="busy"):
            add(narrow, job("long", payload=LONG_VALUE))
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("store_kind", ["postgres"])
def test_a_long_value_on_its_way_holds_no_lock(store, far, proxy):
    claimed = start(store, job("long", group_key="key"))
    proxy.bandwidth = 600_000
    with ThreadPoolExecutor(1) as thread:
        settling = thread.submit(far.settle, [Outcome("long", claimed.token, OutcomeKind.FAIL, LONG_VALUE)])
        others = 0
        while not settling.done():
            add(store, job(f"other{others}", queue="other", group_key="key"))
            others += 1
            time.sleep(0.02)
        assert settling.result() == []
    assert others > 10
    assert record(store, "long").result == LONG_VALUE


def test_long_and_short_values_of_tied_jobs_stay_with_their_jobs(store):
    payloads = [os.urandom(size) for size in (200_000, 10, 500, 2_000)]
    payloads.append(payloads[0])
    add(store, *(job(f"j{n}", payload=each, group_key=f"k{n}") for n, each in enumerate(payloads)))
    claimed = claim(store)
    assert [each.payload for each in claimed] == payloads
    assert store.report("j1", claimed[1].token, payloads[0], [Entry("log", payloads[3])])
    assert record(store, "j1").meta == payloads[0]
    assert [entry.data for entry in store.read_log("job", "j1")] == [payloads[3]]
    store.settle([Outcome(each.id, each.token, OutcomeKind.COMPLETE, each.payload) for each in claimed])
    assert [record(store, each.id).result for each in claimed] == payloads


@pytest.mark.parametrize("store_kind", ["postgres"])
def test_a_claim_that_is_too_much_for_the_link_is_tried_again_with_fewer_jobs(store, store_url, proxy):
    add(store, *numbered("j", 400, payload=os.urandom(1_000)))
    proxy.bandwidth = 170_000  # the server ends a transaction that waits 2 s for its client
    with closing(open_store(proxy.url_for(store_url))) as far:
        claimed = far.claim(["q"], 400, LONG)
    assert 0 < len(claimed.jobs) < 400
    assert claimed.retry_in == 0


def test_a_link_that_goes_silent_in_the_middle_of_a_transfer_is_given_up(store, far, proxy):
    add(store, job("long", payload=LONG_VALUE))
    far.now()
    proxy.bandwidth, before = 100_000, proxy.forwarded
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(far.get, ["long"])
        wait_until(lambda: proxy.forwarded > before + 20_000)
        proxy.refuse()
        proxy.black_hole()
        assert isinstance(reading.exception(timeout=20), StoreUnavailable)
