"""MongoDB beside Celery's own backend, with no server: neither library connects here."""

from decimal import Decimal
from unittest.mock import Mock
from uuid import UUID

import bson
import celery
import pymongo
import pytest
from celery.app.task import Context
from pymongo.errors import BulkWriteError, OperationFailure

from chervil import Celery
from chervil.broker.follow_ups import show_state
from chervil.broker.protocol import ResultMessage, TaskMessage
from chervil.broker.results import EncodedResult
from chervil.broker.results.mongodb import MongoBackend
from chervil.exceptions import TaskRevokedError
from tests.support.servers import HOST

URL = f"mongodb://{HOST}:1/results"


def app_with(url=URL, **settings):
    return Celery(broker="memory://", backend=url, set_as_current=False, **settings)


@pytest.fixture
def collection(monkeypatch):
    monkeypatch.setattr(MongoBackend, "_collection", lambda *_: collection)
    return (collection := Mock())


def test_a_result_that_celery_revoked_reads_as_revoked(collection):
    theirs = celery.Celery(broker="memory://", backend=URL, set_as_current=False).backend
    theirs.collection = collection
    theirs.mark_as_revoked("id", "expired")
    collection.find.return_value = [bson.decode(bson.encode(collection.replace_one.call_args.args[1]))]
    with app_with() as app:
        assert app.AsyncResult("id").state == "REVOKED"
        with pytest.raises(TaskRevokedError, match="expired"):
            app.AsyncResult("id").get(timeout=30)


def as_read(document):
    return bson.decode(bson.encode({"_id": "id", **document}))


def extended_document(app, collection, *args, **kwargs):
    show_state(app.client.broker, TaskMessage("add", args, kwargs, "id", retries=2), None, "SUCCESS", 3)
    [write] = collection.bulk_write.call_args.args[0]
    return as_read(write._doc)


def test_extended_results_cross_both_ways(collection):
    theirs = celery.Celery(
        broker="memory://", backend=URL, set_as_current=False, result_extended=True
    ).backend
    theirs.collection = collection
    call = {"name": "add", "args": [1], "kwargs": {"y": 2}, "retries": 2}
    request = Context(call, task="add", hostname="w@host", delivery_info={"routing_key": "sums"})
    theirs.store_result("id", 3, "SUCCESS", request=request)
    collection.find.return_value = [document := as_read(collection.replace_one.call_args.args[1])]
    with app_with(result_extended=True) as app:
        result = app.AsyncResult("id")
        assert {field: getattr(result, field) for field in call} == call
        assert (result.worker, result.queue, result.result) == ("w@host", "sums", 3)
        collection.find_one.return_value = ours = extended_document(app, collection, 1, y=2)
    assert ours.keys() == document.keys()
    meta = theirs.get_task_meta("id", cache=False)
    assert {field: meta[field] for field in call} == call


def test_stamps_are_fields_of_the_document_if_their_names_can_be(collection):
    stamps = dict.fromkeys(["batch", "_id", "$set", "a\0"], "b1")
    call = TaskMessage("add", id="id", headers={"stamps": stamps, "stamped_headers": list(stamps)})
    with app_with(result_extended=True) as app:
        show_state(app.client.broker, call, None, "SUCCESS", 3)
        [write] = collection.bulk_write.call_args.args[0]
        assert write._doc.keys() & stamps == {"batch"}
        collection.find.return_value = [as_read(write._doc)]
        assert app.backend.get_task_meta("id")["batch"] == "b1"


def test_an_argument_that_a_document_cannot_hold_costs_no_result(collection):
    with app_with(result_extended=True) as app:
        for unfit in (Decimal(1), 2**70, {1: 2}, "\ud800", "x" * 2**21):
            collection.find.return_value = [extended_document(app, collection, unfit, key=UUID(int=1))]
            result = app.AsyncResult("id")
            assert (result.result, result.args, result.kwargs) == (3, None, {"key": UUID(int=1)})


@pytest.mark.parametrize(
    ("duplicates", "tries"),
    [([1], ["abc", "bc"]), ([1, 0, 0], ["abc", "bc", "c", "c"])],
    ids=["race", "done"],
)
def test_a_write_that_meets_its_id_is_tried_once_more(collection, duplicates, tries):
    errors = [BulkWriteError({"writeErrors": [{"code": 11_000, "index": at}]}) for at in duplicates]
    collection.bulk_write.side_effect = [*errors, None]
    with app_with() as app:
        backend = app.client.broker.backend
        backend.write([EncodedResult(each, backend.encode(ResultMessage(each, "SUCCESS"))) for each in "abc"])
    sent = [call.args[0] for call in collection.bulk_write.mock_calls]
    assert ["".join(write._filter["_id"] for write in writes) for writes in sent] == tries


def test_old_results_are_found_by_an_index_if_one_may_be_made(collection):
    collection.create_index.side_effect = [None, OperationFailure("not authorized", 13)]
    with app_with() as app:
        app.client.broker.backend.remove_expired()
    assert [name for name, *_ in collection.mock_calls] == ["create_index", "delete_many"] * 2
    collection.create_index.assert_called_with("date_done")


@pytest.mark.parametrize(
    ("url", "settings", "servers", "login"),
    [
        (
            "mongodb",
            {"host": "a.invalid", "port": 7, "user": "me", "password": "p@ss"},
            [("a.invalid", 7)],
            "me",
        ),
        ("mongodb://", {"host": "a.invalid"}, [("a.invalid", 27_017)], None),
        (
            "mongodb://old:p%40ss@b.invalid/shop",
            {"host": "a.invalid", "port": "7"},
            [("a.invalid", 7)],
            "old",
        ),
        ("mongodb://old:x@a.invalid:7", {"user": "me", "password": "p@ss"}, [("a.invalid", 7)], "me"),
        ("mongodb://", {"host": ["a.invalid:7", "b.invalid:8"]}, [("a.invalid", 7), ("b.invalid", 8)], None),
        ("mongodb://", {"host": "mongodb://me:p%40ss@a.invalid:7/shop"}, [("a.invalid", 7)], "me"),
    ],
)
def test_the_settings_name_the_server_and_the_login(url, settings, servers, login):
    with app_with(url, mongodb_backend_settings=settings | {"appname": "shop", "database": "kept"}) as app:
        backend = app.client.broker.backend
        with pymongo.MongoClient(**backend.client_options(), connect=False) as client:
            assert sorted(client.topology_description.server_descriptions()) == servers
            used = client.options.pool_options._credentials
            assert (used and (used.username, used.password)) == (login and (login, "p@ss"))
            assert client.options.pool_options.appname == "shop"
        assert "a.invalid" in backend.location
        assert "p%40ss" not in backend.location
