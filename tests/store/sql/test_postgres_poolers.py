"""How listeners find out about jobs behind a pooler."""

import select
from contextlib import ExitStack, closing

import psycopg
import pytest
from click.testing import CliRunner

from chervil import Chervil
from chervil.admin.cli import main
from chervil.exceptions import ImproperlyConfigured, StoreUnavailable
from chervil.store import open_store
from chervil.store.protocol import StoreOptions
from chervil.store.sql.postgres import listener as listeners
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer, free_port
from tests.support.stores import add, job
from tests.support.waiting import wait_until


class SessionPooler(PgBouncer):
    def _write(self, name, text):
        return super()._write(name, text.replace("pool_mode = transaction", "pool_mode = session"))


@pytest.fixture
def listening():
    def listening(url, **settings):
        store = stack.enter_context(Chervil("test", store=url, **settings)).client.store
        return store, stack.enter_context(closing(store.listen("work")))

    with ExitStack() as stack:
        yield listening


@pytest.fixture
def patient_probe(monkeypatch):
    """A probe that is heard ends at once, so this only keeps a loaded machine from failing it."""
    monkeypatch.setattr(listeners, "_PROBE_SECONDS", 30)


def assert_is_told(store, listener):
    assert not listener.read().anything
    add(store, job("a"))
    wait_until(lambda: "q" in listener.read().queues)


def assert_polls(listener):
    for _ in range(2):
        assert select.select([listener], [], [], 10)[0]
        assert listener.read().anything


def test_notifications_pass_through_a_session_pooler(postgres_server, listening, patient_probe):
    with SessionPooler(postgres_server) as pooler:
        assert_is_told(*listening(f"{pooler.url}?prefix=session_pooler"))


def test_behind_a_transaction_pooler_it_polls_and_leaves_no_channel_of_the_store(new_store_url, listening):
    url = new_store_url("pgbouncer")
    address, _, prefix = url.partition("?prefix=")
    assert_polls(listening(url)[1])
    with psycopg.connect(address, autocommit=True, prepare_threshold=None) as other:
        channels = [row for _ in range(20) for row in other.execute("SELECT pg_listening_channels()")]
    assert prefix not in str(channels)


def test_a_direct_url_brings_notifications_past_a_transaction_pooler(
    new_store_url, postgres_server, listening, patient_probe
):
    assert_is_told(*listening(new_store_url("pgbouncer"), store_listen_url=f"{postgres_server.url}\n"))


@pytest.mark.parametrize(
    "named", ["must lead to the database", "Connection refused", "authentication failed"]
)
def test_a_direct_url_that_does_not_work_is_reported_and_jobs_are_still_found(
    new_store_url, postgres_server, listening, caplog, named
):
    direct = {
        "must lead to the database": postgres_server.url.replace("/postgres", "/template1"),
        "Connection refused": postgres_server.url_at(free_port()),
        "authentication failed": postgres_server.url.replace(postgres_server.password, "hunter3"),
    }[named]
    assert_polls(listening(new_store_url("pgbouncer"), store_listen_url=direct)[1])
    assert named in caplog.text
    assert "hunter" not in caplog.text


def test_doctor_tries_the_direct_url(new_store_url, postgres_server, monkeypatch):
    monkeypatch.setattr(listeners, "_PROBE_SECONDS", 30)
    url = new_store_url("pgbouncer")
    with closing(open_store(url)) as store:
        add(store, job("a"))
    for direct, is_broken in ((postgres_server.url, False), (postgres_server.url_at(free_port()), True)):
        with Chervil("test", store=url, store_listen_url=direct) as app:
            report = CliRunner().invoke(main, ["doctor"], obj=app).output
        assert "Live workers" in report
        assert ("workers will poll" in report) == is_broken


def test_polling_does_not_hide_an_outage(new_store_url, pgbouncer):
    with Proxy(pgbouncer.port) as proxy:
        store = open_store(proxy.url_for(new_store_url("pgbouncer")), StoreOptions(timeout=1.5))
        store.listen("work").close()
    with pytest.raises(StoreUnavailable):
        store.listen("work")


@pytest.mark.parametrize(
    ("store", "direct"),
    [
        ("postgresql://db.invalid/shop", "redis://db.invalid"),
        ("postgresql://db.invalid/shop", "postgresql://db.invalid/shop?colour=red"),
        ("redis://db.invalid", "postgresql://db.invalid/shop"),
        ("sqlite:///jobs.db", "postgresql://db.invalid/shop"),
    ],
)
def test_a_direct_url_that_cannot_be_right_is_refused(store, direct):
    with pytest.raises(ImproperlyConfigured, match="store_listen_url"):
        _ = Chervil("test", store=store, store_listen_url=direct).client
