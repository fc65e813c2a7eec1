"""Chords on Celery's backend for Google Cloud Storage. Its own code counts, with dicts for Google's side."""

import uuid
from types import SimpleNamespace

import pytest
from celery import Celery
from celery.app.task import Context
from celery.backends import gcs
from celery.backends.base import KeyValueStoreBackend
from kombu.utils.encoding import ensure_bytes

from chervil.contrib.celery import chords


class Conflict(Exception):
    """What Firestore raises when a document to be created exists."""


class Document:
    def __init__(self, documents, key):
        self._documents, self._key = documents, key

    def create(self, fields):
        if self._key in self._documents:
            raise Conflict
        self.set(fields)

    def set(self, fields, merge=False):
        self._documents[self._key] = (self.get() if merge else {}) | fields

    def get(self):
        return self._documents.get(self._key, {})

    def delete(self):
        self._documents.pop(self._key, None)


class StandIn(gcs.GCSBackend):
    def __init__(self, **options):
        KeyValueStoreBackend.__init__(self, **options)
        self.blobs, self.documents, self.next_errors = {}, {}, {}

    def get(self, key):
        if error := self.next_errors.pop(key, None):
            raise error
        return self.blobs.get(key)

    def set(self, key, value):
        self.blobs[key] = value

    def delete(self, key):
        self.blobs.pop(key, None)

    def incr(self, key):
        document = self._firestore_document(key)
        count = document.get().get(self._field_count, 0) + 1
        document.set({self._field_count: count}, merge=True)
        return count

    def _firestore_document(self, key):
        return Document(self.documents, ensure_bytes(key))


@pytest.fixture
def header(monkeypatch):
    """A chord of the members a, b and c, which have yet to run."""
    monkeypatch.setattr(gcs, "Conflict", Conflict, raising=False)
    queue = uuid.uuid4().hex
    with Celery(broker="memory://", backend=f"{__name__}:StandIn", set_as_current=False) as app:
        app.conf.task_default_queue = queue
        backend, body = app.backend, app.signature("total", task_id=queue)
        chords.guard(backend)
        backend.apply_chord(("group", [app.AsyncResult(each) for each in "abc"]), body)

        def run(member, is_rerun=False):
            must_report = not is_rerun or chords.prepare_recount(backend, member, "group", body)
            request = Context(id=member, group="group", chord=body if must_report else None)
            backend.mark_as_done(member, member, request)

        def sent():
            with app.connection_for_read() as connection, connection.SimpleQueue(queue, no_ack=True) as box:
                return [box.get_nowait() for _ in range(box.qsize())]

        yield SimpleNamespace(app=app, backend=backend, run=run, sent=sent)


def assert_one_poller_sends_the_body(header):
    [poller] = header.sent()
    assert poller.headers["task"] == "celery.chord_unlock"
    args, kwargs, _ = poller.payload
    header.app.tasks["celery.chord_unlock"](*args, **kwargs)
    [body] = header.sent()
    assert (body.headers["task"], body.payload[0]) == ("total", [["a", "b", "c"]])


@pytest.mark.parametrize("was_counted", [False, True])
def test_members_that_die_around_their_counts_finish_the_chord_once(header, was_counted):
    for member in "ab":
        if was_counted:
            header.run(member)
        else:
            header.backend.store_result(member, member, "SUCCESS")
    header.run("a", is_rerun=True)
    header.run("b", is_rerun=True)
    header.run("c")
    assert_one_poller_sends_the_body(header)
    assert all("expires_at" in each for each in header.backend.documents.values())


def test_a_member_that_dies_again_before_it_sends_the_poller_sends_it_later(header):
    header.run("a")
    header.run("a", is_rerun=True)
    header.sent()
    header.run("a", is_rerun=True)
    header.run("b")
    header.run("c")
    assert_one_poller_sends_the_body(header)


def test_a_rerun_after_the_chord_has_finished_sends_nothing(header):
    for member in "abc":
        header.run(member)
    header.run("c", is_rerun=True)
    assert [each.headers["task"] for each in header.sent()] == ["total"]
    assert not header.backend.documents


def test_an_outage_as_the_header_is_read_does_not_fail_the_chord(header):
    header.run("a")
    header.run("b")
    header.backend.next_errors[header.backend.get_key_for_group("group")] = ConnectionError("cut")
    header.run("c")
    assert_one_poller_sends_the_body(header)
