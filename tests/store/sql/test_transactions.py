"""A job added within a caller's transaction exists exactly when that commits."""

import asyncio
import select
import sqlite3
from contextlib import ExitStack, asynccontextmanager, closing

import asyncpg
import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from chervil.exceptions import InvalidOption, UnknownParent
from chervil.store.records import Cancel, Limits, Query, Scope, State, Unique, UniqueMode
from tests.support.stores import add, claim, drain, ids, job, record, run, settle, start, states, tick_until
from tests.support.waiting import wait_until

on_postgres = pytest.mark.parametrize("store_kind", ["postgres"])
on_sqlite = pytest.mark.parametrize("store_kind", ["sqlite"])
either_way = pytest.mark.parametrize("ending", ["commit", "rollback"])


def batch():
    return [
        job("plain"),
        job("long", payload=b"x" * 5_000, group_key="k"),
        job("child", parents=["plain"], unique=Unique("u")),
    ]


def address(store_url, driver=""):
    return store_url.partition("?")[0].replace("://", f"{driver and '+'}{driver}://")


def connect(store_url):
    if store_url.startswith("sqlite"):
        connection = sqlite3.connect(store_url.removeprefix("sqlite:///"))
        connection.row_factory = lambda _, row: {"row": row}
        return connection
    return psycopg.connect(address(store_url), row_factory=dict_row, options="-c search_path=pg_catalog")


@pytest.fixture
def connection(store_url):
    with closing(connect(store_url)) as connection:
        yield connection


@pytest.fixture(params=["driver", "sqlalchemy connection", "sqlalchemy session"])
def any_connection(request, store_url, store_kind):
    with ExitStack() as stack:
        if request.param == "driver":
            yield stack.enter_context(closing(connect(store_url)))
            return
        engine = sqlalchemy.create_engine(address(store_url, "psycopg" if store_kind == "postgres" else ""))
        stack.callback(engine.dispose)
        yield stack.enter_context(Session(engine) if "session" in request.param else engine.connect())


@asynccontextmanager
async def async_transaction(library, store_url):
    """Gives a connection, and the object whose `commit` or `rollback` ends its transaction."""
    if library == "asyncpg":
        async with asyncpg.create_pool(address(store_url), min_size=1) as pool, pool.acquire() as connection:
            transaction = connection.transaction()
            await transaction.start()
            yield connection, transaction
    elif library == "psycopg":
        async with await psycopg.AsyncConnection.connect(address(store_url)) as connection:
            yield connection, connection
    else:
        kind, driver = library.split("+")
        engine = create_async_engine(address(store_url, driver))
        async with AsyncSession(engine) if kind == "session" else engine.connect() as connection:
            yield connection, connection
        await engine.dispose()


def assert_outcome(store, ending):
    assert drain(store) == (["plain", "long", "child"] if ending == "commit" else [])


@either_way
def test_jobs_follow_the_transaction(store, any_connection, ending):
    store.now()
    assert store.add(batch(), connection=any_connection) == {}
    assert states(store, "plain", "long", "child") == [None] * 3
    getattr(any_connection, ending)()
    assert_outcome(store, ending)


@either_way
@pytest.mark.parametrize(
    ("store_kind", "library"),
    [
        ("postgres", "asyncpg"),
        ("postgres", "psycopg"),
        ("postgres", "session+asyncpg"),
        ("postgres", "connection+psycopg"),
        ("sqlite", "session+aiosqlite"),
    ],
)
def test_jobs_follow_an_asynchronous_transaction(store, store_url, library, ending):
    async def enqueue():
        async with async_transaction(library, store_url) as (connection, transaction):
            with pytest.raises(InvalidOption, match="aapply_async"):
                store.add(batch(), connection=connection)
            assert await store.add_within(batch(), connection) == {}
            await getattr(transaction, ending)()

    asyncio.run(enqueue())
    assert_outcome(store, ending)


def test_plain_jobs_keep_their_fields(store, connection):
    payload = bytes(range(256)) * 20
    jobs = [job("late", delay=60), job("low"), job("high", priority=3, payload=payload, options=b"\0%s")]
    store.add(jobs, connection=connection)
    connection.commit()
    assert states(store, "late", "low") == [State.DELAYED, State.WAITING]
    high, low = claim(store)
    assert (high.id, high.payload, high.options, low.id) == ("high", payload, b"\0%s", "low")


def test_workers_hear_of_the_commit(store, connection):
    with closing(store.listen("work")) as listener:
        store.add([job("a", group_key="k")], connection=connection)
        assert not select.select([listener], [], [], 0.05)[0]
        connection.commit()
        wait_until(lambda: "q" in listener.read().queues)
    assert ids(claim(store)) == ["a"]


def test_jobs_in_the_way_are_reported(store, connection):
    add(store, job("live"), job("holder", unique=Unique("held")))
    jobs = [job("live"), job("a", unique=Unique("held")), job("b", unique=Unique("new"))]
    jobs += job("c", unique=Unique("new")), job("b")
    assert store.add(jobs, connection=connection) == {0: "live", 1: "holder", 3: "b", 4: "b"}
    connection.commit()
    assert drain(store) == ["live", "holder", "b"]


@either_way
def test_an_ended_job_is_replaced_only_by_the_commit(store, connection, ending):
    run(store, job("a", payload=b"old"))
    assert store.add([job("a", payload=b"new")], connection=connection) == {}
    getattr(connection, ending)()
    assert [each.payload for each in claim(store)] == ([b"new"] if ending == "commit" else [])
    assert ids(store.find(Query()).jobs) == ["a"]


def test_an_unknown_parent_spares_the_transaction(store, connection):
    store.add([job("parent")], connection=connection)
    with pytest.raises(UnknownParent):
        store.add([job("lost"), job("orphan", parents=["nobody"])], connection=connection)
    store.add([job("child", parents=["parent"])], connection=connection)
    connection.commit()
    assert drain(store) == ["parent", "child"]


def test_a_queues_log_hears_of_the_job(store, connection):
    store.set_limits(Scope("queue", "q"), Limits(events=True))
    store.add([job("a")], connection=connection)
    connection.commit()
    tick_until(store, lambda: [entry.kind for entry in store.read_log("queue", "q")] == ["waiting"])


def test_what_is_not_a_connection_is_refused(store, connection):
    with pytest.raises(InvalidOption, match=r"builtins\.str"):
        store.add([job("a")], connection="a string")
    with pytest.raises(InvalidOption, match="asynchronous"):
        asyncio.run(store.add_within([job("a")], connection))


def test_a_connection_to_another_database_is_refused(store, store_url, store_kind, tmp_path):
    other = f"sqlite:///{tmp_path}/other.db"
    if store_kind == "postgres":
        other = address(store_url).removesuffix("postgres") + "template1"
    with closing(connect(other)) as connection:
        with pytest.raises(InvalidOption, match="another database"):
            store.add([job("a")], connection=connection)
        connection.execute("SELECT 1")
    assert store.count() == {}


@on_sqlite
def test_the_first_use_may_be_in_a_transaction_that_has_written(store, connection):
    connection.execute("CREATE TABLE orders (number)")
    connection.execute("INSERT INTO orders VALUES (1)")
    store.add([job("a")], connection=connection)
    connection.commit()
    assert drain(store) == ["a"]


@on_postgres
def test_an_open_transaction_stalls_no_worker(store, connection):
    parent = start(store, job("parent", group_key="k"))
    store.add([job("child", parents=["parent"], group_key="k", workflow="w")], connection=connection)
    settle(store, [parent])
    run(store, job("other", group_key="k"))
    connection.commit()
    assert states(store, "child") == [State.BLOCKED]
    assert drain(store) == ["child"]


@on_postgres
def test_staged_jobs_go_ahead_of_later_ones_in_their_group(store, connection):
    store.add([job("first", group_key="k"), job("second", group_key="k")], connection=connection)
    connection.commit()
    add(store, job("third", group_key="k"))
    assert drain(store) == ["first", "second", "third"]


@on_postgres
@pytest.mark.parametrize("watch", [False, True])
def test_a_staged_job_hides_the_result_of_the_one_whose_id_it_takes(store, connection, watch):
    run(store, job("a"))
    store.add([job("a", payload=b"again", rerun=True)], connection=connection)
    assert states(store, "a") == [State.COMPLETED]
    connection.commit()
    [found] = store.get(["a"], watch)
    assert (found.id, found.state, found.payload, found.result) == ("a", State.BLOCKED, b"again", None)
    assert drain(store) == ["a"]


@on_postgres
def test_the_delay_of_a_staged_job_counts_from_its_enqueue(store, connection):
    store.add([job("a", delay=100, tags=("red",))], connection=connection)
    connection.commit()
    enqueued_by = store.now()
    assert claim(store) == []
    assert enqueued_by + 90 < record(store, "a").due_at <= enqueued_by + 100


@on_postgres
def test_a_staged_job_that_loses_its_key_is_cancelled(store, connection):
    store.add([job("staged", unique=Unique("key"))], connection=connection)
    add(store, job("winner", unique=Unique("key")))
    connection.commit()
    assert drain(store) == ["winner"]
    assert (record(store, "staged").state, record(store, "staged").cause) == (State.CANCELLED, "winner")


@on_postgres
def test_a_staged_repeat_gives_the_holder_its_payload(store, connection):
    unique = Unique("key", UniqueMode.RERUN)
    add(store, job("holder", unique=unique))
    store.add([job("repeat", unique=unique, payload=b"newest")], connection=connection)
    connection.commit()
    assert [(each.id, each.payload) for each in claim(store)] == [("holder", b"newest")]


@on_postgres
def test_a_job_behind_a_full_batch_of_staged_ones_can_be_cancelled(store, connection):
    for part in "ab":
        store.add([job(f"{part}{n}", workflow="w", keep=0) for n in range(600)], connection=connection)
    connection.commit()
    assert store.change(["b599"], Cancel()) == ["b599"]
    assert len(drain(store)) == 1_199
    tick_until(store, lambda: store.count() == {})


@on_postgres
@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_staged_job_stays_watched_when_it_is_admitted(store, connection, from_the_start):
    store.add([job("a", group_key="k", watched=from_the_start)], connection=connection)
    connection.commit()
    with closing(store.listen("jobs")) as listener:
        store.get(["a"], watch=not from_the_start)
        assert drain(store) == ["a"]
        wait_until(lambda: "a" in listener.read().jobs)
