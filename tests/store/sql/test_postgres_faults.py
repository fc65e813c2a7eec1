"""The PostgreSQL store when the server, the network or another client misbehaves."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from chervil.exceptions import ImproperlyConfigured, StoreError, StoreUnavailable
from chervil.store import open_store
from chervil.store.protocol import StoreOptions
from chervil.store.records import Entry, State
from chervil.store.sql import claims
from chervil.store.sql.postgres import database as postgres_database
from chervil.store.sql.postgres.session import lock_number
from tests.support.proxy import Proxy
from tests.support.servers import HOST, PostgresServer, free_port
from tests.support.stores import LONG, add, claim, drain, ids, job, numbered, run, start
from tests.support.waiting import wait_until

HASTY = StoreOptions(timeout=0.5)


@pytest.fixture
def store_kind():
    return "postgres"


@pytest.fixture
def prefix(store_url):
    return store_url.rpartition("=")[2]


@pytest.fixture
def outsider(postgres_server):
    with psycopg.connect(postgres_server.url, autocommit=True, application_name="report") as connection:
        yield connection


@pytest.fixture
def proxy(postgres_server):
    with Proxy(postgres_server.port) as proxy:
        yield proxy


def test_a_driver_in_the_scheme_is_ignored(store_url):
    with closing(open_store(store_url.replace("://", "+asyncpg://"))) as store:
        assert store.count() == {}


@pytest.mark.parametrize(
    ("tail", "named"),
    [("me:secret@localhost/db?colour=red", "'colour'"), ("me:secret%zz@localhost/db", "malformed")],
)
def test_a_bad_url_is_refused_without_its_password(tail, named):
    with pytest.raises(ImproperlyConfigured, match=named) as raised:
        open_store(f"postgresql://{tail}")
    assert "secret" not in str(raised.value)


def test_a_closed_port_is_a_typed_error(postgres_server):
    with pytest.raises(StoreUnavailable, match="Cannot reach"):
        add(open_store(postgres_server.url_at(free_port()), HASTY), job("a"))


def test_a_listener_that_never_answers_is_a_typed_error(postgres_server):
    with socket.create_server((HOST, 0)) as mute, pytest.raises(StoreUnavailable, match="did not answer"):
        add(open_store(postgres_server.url_at(mute.getsockname()[1]), HASTY), job("a"))


@pytest.mark.parametrize("store_kind", ["postgres", "pgbouncer"])
def test_a_wrong_password_is_final_and_is_not_shown(store_url):
    with pytest.raises(StoreError, match="authentication failed") as raised:
        add(open_store(store_url.replace(PostgresServer.password, "mistaken")), job("a"))
    assert "mistaken" not in str(raised.value)


def test_a_claim_whose_commit_went_unanswered_keeps_its_jobs(store, store_url, proxy):
    add(store, *numbered("job", 4))
    with closing(open_store(proxy.url_for(store_url))) as client:
        proxy.swallow_next_reply(containing=b"COMMIT\0")
        assert ids(claim(client, 2)) == ["job0", "job1"]
    assert (proxy.swallowed, store.count()) == (1, {"q": {State.WAITING: 2, State.ACTIVE: 2}})


def test_an_idle_workers_claim_that_went_unanswered_keeps_its_job(store, store_url, proxy):
    with closing(open_store(proxy.url_for(store_url))) as client:
        assert claim(client) == []
        add(store, job("a", payload=b"long" * 1_000))
        proxy.swallow_next_reply(containing=b"WITH survey")
        assert [(each.id, each.payload) for each in claim(client)] == [("a", b"long" * 1_000)]
    assert (proxy.swallowed, store.count()) == (1, {"q": {State.ACTIVE: 1}})


def test_a_resent_report_logs_once(store, store_url, proxy):
    claimed = start(store, job("a"))
    with closing(open_store(proxy.url_for(store_url))) as client:
        proxy.swallow_next_reply(containing=b"one chunk")
        assert client.report("a", claimed.token, None, [Entry("chunk", b"one chunk")])
    assert (proxy.swallowed, len(store.read_log("job", "a"))) == (1, 1)


def test_a_listener_finds_out_that_its_connection_is_silent(store, store_url, proxy):
    store.now()
    with closing(open_store(proxy.url_for(store_url), StoreOptions(timeout=1)).listen("work")) as listener:
        proxy.black_hole()
        with pytest.raises(StoreUnavailable, match="silent"):
            wait_until(lambda: listener.read() is None)


def test_a_frozen_holder_of_the_lock_is_cut_off_and_stops_no_plain_call(store_url, prefix, outsider):
    with closing(open_store(store_url, StoreOptions(pool_size=2))) as store, ThreadPoolExecutor() as threads:
        claimed = start(store, job("running"))
        outsider.execute("BEGIN")
        outsider.execute("SELECT pg_advisory_xact_lock(%s)", [lock_number(prefix)])
        waiting = threads.submit(add, store, job("grouped", group_key="k"))
        assert store.renew({"running": claimed.token}, LONG) == {}
        run(store, job("plain"))
        outsider.execute("SELECT 1")  # still the holder
        waiting.result()
        with pytest.raises(psycopg.OperationalError):
            outsider.execute("SELECT 1")
        assert drain(store) == ["grouped"]


def test_a_bulk_add_sends_a_few_notifications_with_no_job_in_them(store, prefix, outsider):
    outsider.execute(f"LISTEN {prefix}_work")
    add(store, *numbered("job", 10_000))
    heard = [notification.payload for notification in outsider.notifies(timeout=0.2)]
    assert heard == ['{"queues":["q"]}'] * 10


def test_an_old_transaction_is_named_until_it_ends(store, outsider, monkeypatch):
    monkeypatch.setattr(postgres_database, "OLD_TRANSACTION_SECONDS", 0.0)

    def is_named():
        return any(f"{outsider.info.backend_pid} (report)" in risk.message for risk in store.check())

    store.now()
    with outsider.transaction():
        outsider.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        add(store, *numbered("job", 2_000), *numbered("later", 2_000, delay=LONG))
        assert len(drain(store)) == 2_000
        assert is_named()
    assert not is_named()


def test_a_setting_that_can_lose_jobs_is_named(store_url):
    with closing(open_store(f"{store_url}&options=-c%20synchronous_commit%3Doff")) as store:
        assert any("synchronous_commit" in risk.message for risk in store.check())


def test_a_databases_stricter_isolation_level_is_not_inherited(store_url):
    with closing(
        open_store(f"{store_url}&options=-c%20default_transaction_isolation%3Dserializable")
    ) as store:
        assert store._read(lambda session: session.read("SHOW transaction_isolation")) == [
            ("read committed",)
        ]


def test_no_transaction_stays_open_while_a_job_runs(store_url, prefix, outsider):
    with closing(open_store(f"{store_url}&application_name={prefix}")) as store:
        start(store, job("a", group_key="k"))
        found = outsider.execute("SELECT state FROM pg_stat_activity WHERE application_name = %s", [prefix])
        assert found.fetchall() == [("idle",)]


def test_dead_rows_are_swept_without_waiting_for_autovacuum(store, prefix, outsider, monkeypatch):
    monkeypatch.setattr(postgres_database, "SWEEP_AFTER_JOBS", 100)

    def is_swept():
        add(store, *numbered("job", 100, keep=0))
        drain(store)
        swept = "SELECT vacuum_count FROM pg_stat_user_tables WHERE relname = %s"
        return outsider.execute(swept, [f"{prefix}_jobs"]).fetchone()[0]

    wait_until(is_swept)


def test_a_user_needs_no_right_but_to_create_tables(postgres_server, prefix, outsider):
    outsider.execute(f"CREATE ROLE {prefix} LOGIN PASSWORD 'pw'; CREATE SCHEMA AUTHORIZATION {prefix}")
    url = f"postgresql://{prefix}:pw@{HOST}:{postgres_server.port}/{postgres_server.database}"
    with closing(open_store(f"{url}?prefix={prefix}")) as store:
        with psycopg.connect(url) as connection:
            store.add([job("a", group_key="k")], connection=connection)
        assert (drain(store), store.check()) == (["a"], [])


@pytest.mark.parametrize("store_kind", ["postgres", "pgbouncer"])
def test_a_claim_that_freezes_before_its_commit_frees_its_jobs(store, store_url, monkeypatch):
    add(store, job("a"))
    claim_fast, taken = claims.claim_fast, []

    def freeze(*arguments):
        monkeypatch.undo()
        claimed = claim_fast(*arguments)
        assert claim(store) == []
        taken.extend(wait_until(lambda: claim(store)))
        return claimed

    monkeypatch.setattr(claims, "claim_fast", freeze)
    with closing(open_store(store_url)) as frozen:
        assert (claim(frozen), ids(taken)) == ([], ["a"])
