"""What `result_extended` keeps, compared with Celery, and the SQL columns that hold it."""

from contextlib import closing
from uuid import uuid4

import celery
import pytest
import sqlalchemy as sa

from chervil import Celery
from chervil.broker.follow_ups import show_state
from chervil.broker.protocol import TaskMessage
from tests.support.waiting import wait_until

STAMPED = {"stamped_headers": ["batch"], "stamps": {"batch": "b1"}}


@pytest.fixture
def sqlite_url(tmp_path):
    return f"db+sqlite:///{tmp_path / 'results.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, sqlite_url):
    """The settings for a table of the test's own."""
    url = sqlite_url
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_server").url.replace("postgresql", "db+postgresql+psycopg")
    return {"backend": url, "database_table_names": {"task": f"t{uuid4().hex}"}}


def app_with(**settings):
    return closing(Celery(broker="memory://", set_as_current=False, **{"result_extended": True} | settings))


def succeed(app, task_id, name="add", args=(1, 2), headers=STAMPED):
    show_state(app.client.broker, TaskMessage(name, args, {}, task_id, headers=headers), None, "SUCCESS", 3)


def read(app, task_id, *fields):
    meta = app.backend.get_task_meta(task_id, cache=False)
    return [meta.get(field) for field in fields]


def execute(url, statement):
    with sa.create_engine(url.removeprefix("db+"), poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text(statement))


@pytest.mark.parametrize("backend", ["redis", "sqlite"])
def test_every_state_says_what_celerys_does(new_fleet, redis_server, sqlite_url, backend):
    fleet = new_fleet(backend=redis_server.url if backend == "redis" else sqlite_url, result_extended=True)
    readers = [fleet.producer(library).app for library in ("celery", "chervil")]
    assert readers[0].AsyncResult("none").state == "PENDING"  # which makes the tables
    queues = {library: f"{fleet.queue}-{library}" for library in ("celery", "chervil")}
    for worker in [fleet.launch_worker(library, task_default_queue=queues[library]) for library in queues]:
        worker.wait_for_log(" ready.")
    t = fleet.producer("celery")
    for queue in queues.values():
        calls = {
            "SUCCESS": t.add.s(1, y=2),
            "FAILURE": t.fail.s(1),
            "REVOKED": t.add.s(1, 2).set(expires=0.001, countdown=0.01),
            "HALFWAY": t.report.s(queue),
        }
        for state, call in calls.items():
            call.stamp(batch="b1")
            task_id = call.apply_async(queue=queue).id
            wait_until(lambda: read(readers[1], task_id, "status") == [state])  # noqa: B023
            for app in readers:
                called = read(app, task_id, "name", "args", "kwargs", "retries", "queue")
                assert called == [call.task, list(call.args), call.kwargs, 0, queue]
                assert read(app, task_id, "stamped_headers", "batch") == [["batch"], "b1"]
                assert "@" in read(app, task_id, "worker")[0]
        fleet.open_gate(queue)


def test_a_table_without_the_columns_gains_them_and_keeps_its_results(database):
    with app_with(**database, result_extended=False) as plain, app_with(**database) as app:
        succeed(plain, "before")
        succeed(app, "extended")
        succeed(plain, "after")
        for task_id in ("before", "after"):
            assert read(app, task_id, "result", "name", "args") == [3, None, None]
        assert read(app, "extended", "result", "name", "args", "batch") == [3, "add", [1, 2], "b1"]
        assert plain.AsyncResult("extended").result == 3


def test_celery_reads_a_table_that_we_made(sqlite_url):
    with app_with(backend=sqlite_url) as app:
        succeed(app, "a")
    with celery.Celery(broker="memory://", backend=sqlite_url, set_as_current=False) as theirs:
        theirs.conf.result_extended = True
        assert read(theirs, "a", "result", "name", "args", "batch") == [3, "add", [1, 2], "b1"]


def test_a_table_that_cannot_be_altered_still_takes_results(sqlite_url, caplog):
    def refuse_to_alter(cursor, statement, *_):
        if statement.startswith("ALTER"):
            cursor.execute("SELECT not_allowed")

    with app_with(backend=sqlite_url, result_extended=False) as plain:
        succeed(plain, "before")
    with app_with(backend=sqlite_url) as app:
        sa.event.listen(app.client.broker.backend._engine, "do_execute", refuse_to_alter)
        succeed(app, "a")
        assert [read(app, each, "result", "name") for each in ("before", "a")] == [[3, None], [3, None]]
    assert "ALTER TABLE celery_taskmeta ADD" in caplog.text


def test_a_field_that_does_not_fit_its_column_costs_no_result(database):
    url, table = database["backend"], database["database_table_names"]["task"]
    with app_with(**database) as app:
        succeed(app, "unfit", name="n" * 200, args=[object()])
        assert read(app, "unfit", "result", "name", "args", "kwargs") == [3, "n" * 155, None, {}]
        execute(url, f"UPDATE {table} SET kwargs = substr(kwargs, 1, 0)")
        assert read(app, "unfit", "result", "kwargs") == [3, None]
        execute(url, f"ALTER TABLE {table} ADD COLUMN rule INTEGER CHECK (length(args) < 100)")
        succeed(app, "long", args=["x" * 100])
        assert read(app, "long", "result", "args") == [3, None]


@pytest.mark.parametrize(
    "headers",
    [
        {"stamped_headers": ["status", "result", "name"], "stamps": {"status": 1, "result": 1, "name": 1}},
        {"stamped_headers": 1, "stamps": {"batch": "b1"}},
        {"stamped_headers": [[]], "stamps": "b1"},
    ],
)
def test_no_stamp_takes_the_place_of_a_field(redis_server, sqlite_url, headers):
    for url in (redis_server.url, sqlite_url):
        with app_with(backend=url) as app:
            succeed(app, task_id := str(uuid4()), headers=headers)
            assert read(app, task_id, "status", "result", "name", "batch") == ["SUCCESS", 3, "add", None]
