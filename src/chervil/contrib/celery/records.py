"""Celery's messages as job records, and the client that keeps them in a store.

A record's options hold the message's headers and properties. Its payload is JSON that starts with the
arguments, so that the dashboard can show them.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from chervil.app import Chervil
from chervil.broker.client import StoreAndBrokerBackend
from chervil.broker.protocol import Message
from chervil.broker.protocol.message import for_resending
from chervil.broker.routing import Route
from chervil.broker.transports import OutgoingMessage
from chervil.client.backend import Backend, store_options
from chervil.client.endings import expect_endings
from chervil.client.options import JobOptions, RecordOptions
from chervil.client.plan import LINK_OPTIONS, new_id, read_links, retention, store_priority
from chervil.client.settings import Settings
from chervil.client.store_backend import StoreBackend
from chervil.codec.limits import too_large
from chervil.contrib.celery import payloads, results, settings
from chervil.contrib.celery.broker import GuestBroker
from chervil.exceptions import (
    DecodeError,
    ImproperlyConfigured,
    InvalidOption,
    UnknownParent,
)
from chervil.store import open_store
from chervil.store.protocol import Store
from chervil.store.records import (
    DEAD,
    Change,
    ClaimedJob,
    Edge,
    JobRecord,
    Links,
    NewJob,
    Outcome,
    OutcomeKind,
    Revive,
    Swap,
    When,
)
from chervil.utils import units

TOLD = "told"  # a key of a record's error: Celery's own code has handled this ending
ALIASES = "celery.aliases"  # in the shared map: the job that held a repeat's unique key

_NOTHING_FOLLOWS = b', {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'
_KEPT_OPTIONS = (LINK_OPTIONS | {"lifo"}) - {"depends_on", "on_parent_failure"}
_REFUSED_OPTIONS = RecordOptions.__optional_keys__ - _KEPT_OPTIONS
_GOES_ON = "chervil_goes_on"  # a property of a job's own retry or replacement
_UNUSUAL = object()
_FINAL = frozenset({OutcomeKind.FAIL, OutcomeKind.CANCEL})


@dataclass
class Running:
    """What the job that runs here has sent or stored under its own id, for its outcome to carry."""

    job: ClaimedJob
    successor: NewJob | None = None  # its retry, or its replacement
    meta: dict[str, Any] | None = None  # the last state that it stored, if the store does not have it yet
    value: bytes | None = None  # its result, as JSON
    has_reported: bool = False
    is_over: bool = False  # a thread of the task may outlive it


running: ContextVar[Running | None] = ContextVar("celery_job", default=None)


def own_run(task_id: str) -> Running | None:
    run = running.get()
    return run if run and run.job.id == task_id and not run.is_over else None


class RecordClient(StoreBackend):
    guest: Any

    def send(self, message: Message, queue: str) -> None:
        if run := own_run(str(message.headers.get("id"))):
            message.properties[_GOES_ON] = True
        job = self._record_of(message, queue)
        if run:
            links = run.job.links
            if queue != run.job.queue and links and (links.group_key or links.unique):
                raise InvalidOption("A job with a group_key or a unique_key cannot move to another queue.")
            run.successor = job
        elif (holder := self.add([job]).get(0)) is None:
            return
        elif holder != job.id:
            self.store.add([], [Swap(ALIASES, job.id, holder.encode(), ttl=job.keep_dead)])
        elif not (job.links and job.links.unique):
            # Celery reuses the ids of live tasks, as in a replacement. A stand-in waits for the id.
            options = replace(JobOptions.decode(job.options), stands_for=job.id).encode()
            stand_in = replace(job, id=new_id(), options=options, eta=None)
            links = replace(job.links or Links(), parents=(Edge(job.id, When.ALWAYS),))
            try:
                self.add([replace(stand_in, links=links)])
            except UnknownParent:  # it has ended since, and left no record
                self.add([stand_in])

    def take_id(self, stand_in: ClaimedJob, options: JobOptions) -> bool:
        """Adds a stand-in's message under its own id. False if that is still in use."""
        job = self._new_job(str(options.stands_for), stand_in.queue, stand_in.name, stand_in.payload)
        job.options, job.eta = replace(options, stands_for=None).encode(), options.eta
        links = replace(stand_in.links or Links(), parents=())
        job.priority, job.links = stand_in.priority, None if links == Links() else links
        return not self.add([job])

    def change(self, ids: Sequence[str], change: Change) -> list[str]:
        if isinstance(change, Revive) and self.guest.backend.as_uri() != "chervil://":
            dead = [job.id for job in self.records(ids) if job and job.state in DEAD]
            results.forget_failures(self.guest.backend, dead)
        return super().change(ids, change)

    def _new_job(self, job_id: str, queue: str, name: str, payload: bytes) -> NewJob:
        keep, keep_dead = self._retention
        return NewJob(job_id, queue, name, payload, keep=keep, keep_dead=keep_dead)

    @cached_property
    def _retention(self) -> list[float]:
        return [retention(self.conf, name) for name in ("result_expires", "dead_letter_expires")]

    def _record_of(self, message: Message, queue: str) -> NewJob:
        usual = _usual_headers()
        headers = {key: value for key, value in message.headers.items() if usual.get(key, _UNUSUAL) != value}
        properties = dict(message.properties)
        if not (headers.get("task") and headers.get("id")):
            raise InvalidOption("A store carries only Celery's tasks, sent with task_protocol = 2.")
        for option in _REFUSED_OPTIONS.intersection(properties):
            raise InvalidOption(f"{option} is an option of Chervil's own tasks, and not of a Celery app's.")
        given, links = {}, None
        if kept := _KEPT_OPTIONS.intersection(properties):
            given = {key: value for key in kept if (value := properties.pop(key)) is not None}
            links = read_links(given)
        if links and links.unique and _has_followers(message):
            raise InvalidOption("unique_key cannot go with link, link_error, a chain or a chord's header.")
        form, payload = _payload_of(message)
        if len(payload) > self.codec.max_bytes:
            raise too_large(self.codec.max_bytes, len(payload))
        hard, soft = headers.get("timelimit") or (None, None)
        eta = headers.get("eta") and units.timestamp("eta", headers["eta"], self.conf.naive_zone)
        job_id, name = units.name("task_id", str(headers.pop("id"))), headers.pop("task")
        job = self._new_job(job_id, units.name("queue", queue), units.name("A task's name", name), payload)
        job.eta, job.links, job.lifo = eta, links, bool(given.get("lifo"))
        if priority := properties.get("priority"):
            job.priority = store_priority(self.conf, priority)
        properties["body"] = [form, message.content_type, message.content_encoding]
        job.options = JobOptions(
            eta=eta,
            time_limit=units.time_limit("time_limit", hard),
            soft_time_limit=units.time_limit("soft_time_limit", soft),
            root_id=headers.pop("root_id", None),
            parent_id=headers.pop("parent_id", None),
            argsrepr=headers.pop("argsrepr", None),
            kwargsrepr=headers.pop("kwargsrepr", None),
            stamps=headers.get("stamps") or None,
            headers=headers,
            properties=properties,
        ).encode()
        return job


class _DrainingClient(RecordClient, StoreAndBrokerBackend):
    """Commands, revokes, queue depths and purges reach the old broker too."""

    def as_message(self, record: JobRecord) -> OutgoingMessage | None:
        message = message_of(record)
        if (group_id := message.headers["group"]) and self.store.entries(chord_space(group_id)):
            return None  # the store has its chord's count
        message.properties = for_resending(message.properties)
        return OutgoingMessage.of(message, Route.to(record.queue))


class EndingsFirstStore:
    """A supervisor's store. It commits the job that tells of an ending before the ending itself.

    A supervisor that is killed in between leaves a job that runs again, and never an untold failure.
    """

    def __init__(self, store: Store, client: RecordClient) -> None:
        self._store = store
        self._client = client

    def settle(self, outcomes: Sequence[Outcome]) -> list[str]:
        if untold := [each.id for each in outcomes if each.kind in _FINAL and _is_untold(each.result)]:
            expect_endings(self._client, untold)
        return self._store.settle(outcomes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


def _is_untold(error: bytes | None) -> bool:
    return error is not None and not msgspec.json.decode(error).get(TOLD)


def keeping_retries(encoded: bytes) -> bytes:
    """The options of a job whose message counts its retries, while its record counts none."""
    options = JobOptions.decode(encoded)
    properties = {key: value for key, value in (options.properties or {}).items() if key != _GOES_ON}
    return replace(options, properties=properties or None).encode()


def chord_space(group_id: str) -> str:
    """Where `chervil://` counts a chord, in the shared map."""
    return f"celery.chord.{group_id}"


def message_of(job: ClaimedJob | JobRecord) -> Message:
    """Rebuilds the message. It has the record's id, since a debounced repeat passes its options on."""
    options, body = JobOptions.decode(job.options), job.payload or b""
    properties = options.properties or {}
    match properties.pop("body", None):
        case ["arguments", content_type, encoding]:
            body = body[:-1] + _NOTHING_FOLLOWS
        case ["base64", content_type, encoding]:
            body = b64decode(msgspec.json.decode(body)[2])
        case ["whole", content_type, encoding]:
            pass
        case _:
            raise DecodeError("The job was not sent by a Celery app. Give it a queue of Chervil's own app.")
    headers = _usual_headers()
    headers["root_id"], headers["parent_id"] = options.root_id, options.parent_id
    headers["argsrepr"], headers["kwargsrepr"] = options.argsrepr, options.kwargsrepr
    headers.update(options.headers or (), id=job.id, task=job.name)
    if properties.pop(_GOES_ON, False) and not job.retries:
        headers["retries"] = 0  # it was a dead letter, and has all its attempts again
    if options.redelivered:
        properties["delivery_info"]["redelivered"] = True
    return Message(body, content_type, encoding, headers, properties)


def _usual_headers() -> dict[str, Any]:
    """A record leaves these out, which saves space and time."""
    return {
        "lang": "py",
        "shadow": None,
        "eta": None,
        "expires": None,
        "group": None,
        "group_index": None,
        "retries": 0,
        "timelimit": [None, None],
        "replaced_task_nesting": 0,
        "stamped_headers": None,
        "stamps": {},
    }


def _payload_of(message: Message) -> tuple[str, bytes]:
    if message.content_type != payloads.JSON or message.headers.get("compression"):
        return "base64", b'[[],{},"%b"]' % b64encode(message.body)
    if message.body.endswith(_NOTHING_FOLLOWS):
        return "arguments", message.body.removesuffix(_NOTHING_FOLLOWS) + b"]"
    return "whole", message.body


def _has_followers(message: Message) -> bool:
    return any(payloads.open_own(message)[2].values())


def open_client(conf: Settings, guest: Any) -> RecordClient:
    store = open_store(conf.store_url, store_options(conf))
    client: RecordClient
    if conf.broker_url:
        client = _DrainingClient(conf, store, lambda: "<your app>")
        client.broker = GuestBroker(conf, guest)
    else:
        client = RecordClient(conf, store, lambda: "<your app>", lambda conf, options: options["queue"])
    client.guest = guest
    return client


def open_for_worker(conf: Settings, guest: Any) -> RecordClient:
    client = open_client(conf, guest)
    client.store = cast(Store, EndingsFirstStore(client.store, client))
    return client


class StoreApp(Chervil):
    """Gives a Celery app's producer the client and the `control` of its store."""

    guest: Any

    def _connect(self) -> Backend:
        with self._lock:
            self._client = self._client or open_client(self.conf, self.guest)
            return self._client


@cache
def store_app(guest: Any) -> StoreApp:
    own = settings.for_store(guest)
    for refusal in settings.useless_keys(own):
        raise ImproperlyConfigured(refusal)
    app = StoreApp(guest.main, set_as_current=False, **own)
    app.guest = guest
    return app


def client_of(guest: Any) -> RecordClient:
    client = store_app(guest).client
    assert isinstance(client, RecordClient)
    return client
