"""Each result store, written by either library's worker and read by the other's client."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from chervil import Celery
from chervil.broker.results import EncodedResult
from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.protocol import ResultMessage
from tests.apps.wire import Refused
from tests.support.brokers import MemcachedServer
from tests.support.redis_topologies import command
from tests.support.servers import HOST

PATIENCE = 30


@pytest.fixture(scope="module")
def memcached():
    with MemcachedServer() as server:
        yield server


@pytest.fixture
def backend_url(request, tmp_path):
    if request.param == "sqlite":
        return f"db+sqlite:///{tmp_path / 'results.db'}"
    if request.param == "postgres":
        return request.getfixturevalue("postgres_server").url.replace("postgresql", "db+postgresql+psycopg")
    return request.getfixturevalue({"redis": "redis_server", "memcached": "memcached"}[request.param]).url


def each_way(fleet):
    """Each library's producer, with a worker of the other's."""
    queues = {library: f"{fleet.queue}-{library}" for library in ("chervil", "celery")}
    for worker in [fleet.launch_worker(library, task_default_queue=queues[library]) for library in queues]:
        worker.wait_for_log(" ready.")
    yield fleet.producer("celery", task_default_queue=queues["chervil"])
    yield fleet.producer("chervil", task_default_queue=queues["celery"])
    yield fleet.producer("chervil", task_default_queue=queues["chervil"])


def check_results(t):
    patience = {"timeout": PATIENCE, "interval": 0.02}
    assert (t.add.s(1, 1) | t.add.s(1)).delay().get(**patience) == 3
    assert t.flaky.delay(1).get(**patience) == 1
    with pytest.raises(Refused):
        t.fail.delay().get(**patience)


@pytest.mark.parametrize("backend_url", ["sqlite", "postgres", "memcached"], indirect=True)
def test_results_and_chords_cross_both_ways(new_fleet, backend_url):
    fleet = new_fleet(backend=backend_url, result_chord_retry_interval=0.1)
    for t in each_way(fleet):
        check_results(t)
        chord = t.chord([t.add.s(1, 1), t.add.s(1, 1) | t.add.s(1)], t.echo.s())
        assert chord.delay().get(timeout=PATIENCE, interval=0.02) == [2, 3]
        failing = t.chord([t.add.s(1, 1), t.fail.s()], t.echo.s()).delay()
        with pytest.raises(t.errors.ChordError):
            t.app.AsyncResult(failing.id).get(timeout=PATIENCE, interval=0.02)


def test_rpc_results_cross_both_ways(new_fleet, server):
    for t in each_way(new_fleet(broker=server.url, backend="rpc://")):
        check_results(t)
    assert t.add.delay_many([(n, 1) for n in range(200)]).get(timeout=PATIENCE) == list(range(1, 201))
    with pytest.raises(InvalidOption, match="chord"):
        t.chord([t.add.s(1, 1)], t.echo.s()).delay()


def test_rpc_replies_that_nobody_reads_expire_on_redis(redis_server):
    with Celery(broker=redis_server.url, backend="rpc://", set_as_current=False) as app:
        app.conf.result_expires = 600
        backend = app.client.broker.backend
        caller = backend.reply_to()
        backend.write([EncodedResult("a", backend.encode(ResultMessage("a", "SUCCESS")), reply_to=caller)])
        assert 0 < command(redis_server, "TTL", caller) <= 600
        assert app.AsyncResult("a").state == "SUCCESS"


def test_other_serializers_and_extended_results(new_fleet):
    formats = {"task_serializer": "msgpack", "result_serializer": "msgpack", "accept_content": ["msgpack"]}
    for t in each_way(new_fleet(**formats, result_compression="gzip", result_extended=True)):
        check_results(t)
        result = t.chord([t.add.s(1, 1), t.add.s(2, 2)], t.total.s()).delay()
        assert (result.get(timeout=PATIENCE), result.name, result.args) == (6, "tasks.total", [[2, 4]])


@pytest.mark.parametrize("backend_url", ["redis", "sqlite", "postgres", "memcached"], indirect=True)
def test_a_success_is_never_overwritten_until_it_is_forgotten(backend_url, tmp_path):
    with Celery(broker="memory://", backend=backend_url, set_as_current=False) as app:
        backend, task_id = app.client.broker.backend, str(tmp_path)

        def write(*states):
            backend.write(
                [EncodedResult(task_id, backend.encode(ResultMessage(task_id, each))) for each in states]
            )
            return app.AsyncResult(task_id).state

        assert (write("STARTED"), write("HALFWAY", "SUCCESS", "STARTED"), write("STARTED")) == (
            "STARTED",
            "SUCCESS",
            "SUCCESS",
        )
        app.AsyncResult(task_id).forget()
        assert app.AsyncResult(task_id).state == "PENDING"
        group = app.GroupResult(task_id, [app.AsyncResult("a"), app.AsyncResult("b")], app=app).save()
        assert app.GroupResult.restore(task_id, app=app) == group
        group.delete()
        assert app.GroupResult.restore(task_id, app=app) is None


@pytest.mark.parametrize("backend_url", ["sqlite"], indirect=True)
def test_a_rival_may_make_each_table_first(backend_url):
    rival, made = sa.create_engine(backend_url.removeprefix("db+"), poolclass=sa.NullPool), []
    with Celery(broker="memory://", backend=backend_url, set_as_current=False) as app:

        @sa.event.listens_for(app.client.broker.backend._engine, "before_cursor_execute")
        def let_the_rival_go_first(_connection, _cursor, statement, *_):
            if "CREATE TABLE" in statement:
                with rival.begin() as connection:
                    made.append(connection.exec_driver_sql(statement))

        assert app.AsyncResult("none").state == "PENDING"
    assert len(made) == 2


@pytest.mark.parametrize("backend_url", ["redis", "sqlite", "postgres", "memcached"], indirect=True)
def test_a_group_saved_again_by_many_is_always_there(backend_url, tmp_path):
    with Celery(broker="memory://", backend=backend_url, set_as_current=False) as app:

        def save_and_restore(member):
            app.GroupResult(str(tmp_path), [app.AsyncResult(member)], app=app).save()
            return app.GroupResult.restore(str(tmp_path), app=app)

        with ThreadPoolExecutor(4) as threads:
            assert None not in list(threads.map(save_and_restore, map(str, range(40))))
        assert [each.id for each in save_and_restore("last")] == ["last"]


@pytest.mark.parametrize("backend_url", ["sqlite"], indirect=True)
def test_old_rows_are_removed(backend_url):
    with Celery(broker="memory://", backend=backend_url, set_as_current=False) as app:
        backend = app.client.broker.backend
        for task_id, days in (("old", 2), ("new", 0)):
            result = ResultMessage(task_id, "SUCCESS", date_done=datetime.now(UTC) - timedelta(days))
            backend.write([EncodedResult(task_id, backend.encode(result))])
        backend.remove_expired()
        assert [app.AsyncResult(each).state for each in ("old", "new")] == ["PENDING", "SUCCESS"]


def test_a_mongodb_document_is_one_that_celery_reads():
    import celery

    url = f"mongodb://{HOST}:1/results"  # neither library connects
    with closing(Celery(broker="memory://", backend=url, set_as_current=False)) as app:
        ours, theirs = app.client.broker.backend, celery.Celery(backend=url, set_as_current=False).backend
        document = ours.document(ours.encode(ResultMessage("id", "FAILURE", Refused("no"), "trace")))
    assert document.keys() == {"status", "result", "traceback", "children", "date_done"}
    assert repr(theirs.exception_to_python(theirs.decode(document["result"]))) == "Refused('no')"


def test_without_a_backend_a_wait_says_what_is_missing(new_fleet):
    result = new_fleet(backend=None).producer().add.delay(1, 1)
    with pytest.raises(ImproperlyConfigured, match="backend="):
        result.get(timeout=PATIENCE)
