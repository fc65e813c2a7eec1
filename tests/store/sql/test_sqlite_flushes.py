"""Writers that compete flush the log after their turns, and nobody is told of a commit before its flush."""

import errno
import fcntl
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from chervil.exceptions import StoreUnavailable
from chervil.store import open_store
from chervil.store.common import may_have_had_effect
from chervil.store.protocol import StoreOptions
from chervil.store.sql.session import Mode
from chervil.store.sql.sqlite import connection
from tests.support.stores import add, job
from tests.support.waiting import wait_until

FLUSH = "fsync" if sys.platform == "darwin" else "fdatasync"
NORMAL, FULL = 1, 2


@pytest.fixture
def stores(tmp_path, monkeypatch):
    """Two clients of one file. The first has just found another writer in its way."""
    monkeypatch.setattr(connection, "_CONTENDED_SECONDS", 600.0)
    url, options = f"sqlite:///{tmp_path}/jobs.db", StoreOptions(timeout=0.05)
    with ExitStack() as stack:
        contended, other = (stack.enter_context(closing(open_store(url, options))) for _ in range(2))
        contended.count(), other.count()
        with open(tmp_path / "jobs.db-wal") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            with pytest.raises(StoreUnavailable, match="locked"):
                add(contended, job("turned away"))
        yield contended, other


def synchronous(store):
    return store._database.run(Mode.READ, lambda session: session.read("PRAGMA synchronous"))[0][0]


def test_others_go_on_during_a_flush_and_flush_what_they_have_seen(stores, monkeypatch):
    (contended, other), flush = stores, getattr(os, FLUSH)
    flushes, may_end = [], threading.Event()

    def first_is_slow(descriptor):
        flushes.append(descriptor)
        assert len(flushes) > 1 or may_end.wait(30)
        flush(descriptor)

    monkeypatch.setattr(os, FLUSH, first_is_slow)
    with ThreadPoolExecutor() as threads:
        adding = threads.submit(add, contended, job("a"))
        try:
            wait_until(lambda: flushes)
            add(other, job("b"))  # SQLite flushes this one itself
            assert other.get(["a"])[0]
            assert len(flushes) == 2
            assert other.add([job("a")]) == {0: "a"}
            assert len(flushes) == 3
            assert not adding.done()
        finally:
            may_end.set()
    adding.result()
    assert other.get(["a"])[0]
    assert len(flushes) == 3


def test_a_failed_flush_fails_the_call(stores, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, FLUSH, fail)
    with pytest.raises(StoreUnavailable, match="Check the disk") as raised:
        add(stores[0], job("a"))
    assert may_have_had_effect(raised.value)


def test_a_writer_that_is_alone_again_flushes_in_its_commit(stores):
    contended, _ = stores
    add(contended, job("a"))
    assert synchronous(contended) == NORMAL
    contended._database._connection._contended_until = 0.0
    add(contended, job("b"))
    assert synchronous(contended) == FULL
