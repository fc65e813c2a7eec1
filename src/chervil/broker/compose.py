"""Turns a call, or the start of a workflow, into Celery's messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from chervil.broker import canvas
from chervil.broker.broker import Broker
from chervil.broker.protocol import TaskMessage
from chervil.broker.protocol.tasks import Signature
from chervil.broker.results import Chords, CountingBackend, Tree
from chervil.broker.routing import Route
from chervil.broker.transports import OutgoingMessage
from chervil.client import publish_signals
from chervil.client.options import JobOptions, RecordOptions, needs_store
from chervil.client.plan import CALL_OPTIONS, BasePlan, new_id, read_job_options
from chervil.client.routes import queue_for
from chervil.codec import Codec
from chervil.exceptions import InvalidOption
from chervil.telemetry import hooks
from chervil.utils import units

CHORD_UNLOCK = "celery.chord_unlock"
_RECORD_OPTIONS = RecordOptions.__optional_keys__
_WIRE_OPTIONS = (
    "link",
    "link_error",
    "chain",
    "chord",
    "group_id",
    "group_index",
    "stamped_headers",
    "retries",
)
_UNUSED_CODEC = Codec()  # a plan for records needs one; a message has the broker's format


class Sending(Protocol):
    """What the app, which is above this package, has to say about a step's call."""

    def offer(self, task: Signature) -> Signature | None:
        """The call as the app's overrides of sending leave it, or None if one does not send it."""

    def all_options(self, task: Signature) -> Mapping[str, Any]:
        """The call's options, with those of its task and its route."""


class NewMessage(Struct, weakref=True):
    """A call of a task, ready to be published."""

    id: str
    queue: str
    keep: float  # 0 if its result is ignored
    message: OutgoingMessage


class MessagePlan(BasePlan[NewMessage], kw_only=True):
    """A plan for Celery's messages."""

    broker: Broker
    route: Route
    template: TaskMessage

    def build(self, codec: Codec, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NewMessage:
        template, backend = self.template, self.broker.backend if self.keep else None
        if hooks.stamp is not None:
            template = _with_options(template, JobOptions.decode(hooks.stamp(self, job_id)))
        if backend and not backend.takes_id(job_id):
            raise InvalidOption(
                f"The backend {backend.location} cannot keep a result under the id {job_id!r:.80}. "
                "Use a shorter one, with no spaces or control characters."
            )
        origin, reply_to = publish_signals.origin(), template.reply_to or (backend and backend.reply_to())
        task = replace(
            template,
            id=job_id,
            args=args,
            kwargs=kwargs,
            origin=origin,
            reply_to=reply_to or publish_signals.reply_address(origin),
        )
        message = self.broker.tasks.build(task, self.serializer, self.compression)
        return NewMessage(job_id, self.queue, self.keep, OutgoingMessage.of(message, self.route))

    def with_options(self, options: JobOptions) -> Self:
        return replace(self, options=options.encode(), template=_with_options(self.template, options))


def _refuse_record_options(options: Mapping[str, Any]) -> None:
    for option in sorted(_RECORD_OPTIONS.intersection(options)):
        if options[option] is not None:
            raise needs_store(option)


def plan_message(
    broker: Broker, name: str, options: Mapping[str, Any], is_foreign: bool = False
) -> MessagePlan:
    """The options of a foreign signature were checked by whoever made it, and may be newer than ours."""
    conf, get = broker.conf, options.get
    _refuse_record_options(options)
    stamps = {each: get(each) for each in get("stamped_headers") or ()}
    common = {
        option: value
        for option, value in options.items()
        if option not in _WIRE_OPTIONS and (option in CALL_OPTIONS or not (is_foreign or option in stamps))
    }
    if "countdown" in common and "eta" in common:
        raise InvalidOption("Give countdown or eta, not both.")
    read = replace(read_job_options(conf, common), stamps=stamps or None)
    priority = get("priority", conf.task_default_priority)
    is_ignored = get("ignore_result", conf.task_ignore_result)
    is_transient = get("delivery_mode") in (1, "transient")
    template = TaskMessage(
        task=units.name("A task's name", name),
        id="",
        retries=units.whole_number("retries", get("retries", 0), 0),
        group_id=get("group_id") and units.name("group_id", options["group_id"]),
        group_index=get("group_index"),
        ignore_result=True if is_ignored else read.ignore_result,
        priority=None if priority is None else units.whole_number("On a broker, priority", priority, 0, 255),
        reply_to=get("reply_to") and units.name("reply_to", options["reply_to"]),
        # With no `expiration`: a broker would drop the message, where a worker answers its result.
        properties=(read.properties or {}) | ({"delivery_mode": 1} if is_transient else {}),
        callbacks=get("link") or None,
        errbacks=get("link_error") or None,
        chain=get("chain"),
        chord=get("chord"),
    )
    queue_for(conf, {"queue": get("queue", conf.task_default_queue)})  # which may have to be a declared one
    route = broker.topology.route(options)
    return MessagePlan(
        broker=broker,
        route=route,
        template=_with_options(template, read),
        name=name,
        queue=route.queue or route.routing_key,
        options=read.encode(),
        keep=0.0 if is_ignored else 1.0,
        serializer=get("serializer", conf.task_serializer),
        compression=get("compression", conf.task_compression),
    )


def _with_options(template: TaskMessage, options: JobOptions) -> TaskMessage:
    own: dict[str, Any] = {"argsrepr": options.argsrepr, "kwargsrepr": options.kwargsrepr}
    own |= {"stamps": options.stamps, "stamped_headers": options.stamps and list(options.stamps)}
    return replace(
        template,
        eta=units.moment(options.eta),
        expires=units.moment(options.expires),
        time_limit=options.time_limit,
        soft_time_limit=options.soft_time_limit,
        root_id=options.root_id,
        parent_id=options.parent_id,
        shadow=options.shadow,
        headers=(options.headers or {})
        | {header: value for header, value in own.items() if value is not None},
    )


class Dispatch:
    """Collects messages. Nothing is written until `ready`, so a bad step in the middle starts nothing."""

    def __init__(self, broker: Broker, sending: Sending, is_foreign: bool, **lineage: Any) -> None:
        self.first_ids: list[str] = []
        self._broker = broker
        self._sending = sending
        self._is_foreign = is_foreign
        self._lineage = {option: value for option, value in lineage.items() if value is not None}
        self._jobs: list[NewMessage] = []
        self._chords: list[tuple[str, int, Tree]] = []

    def add(self, sig: Signature, args: Sequence[Any] = ()) -> None:
        """Takes a signature in normal form, and uses it up."""
        canvas.give(sig, args)
        self._start(sig, [])

    def ready(self) -> list[OutgoingMessage]:
        backend = self._broker.backend
        for chord in self._chords:
            assert isinstance(backend, CountingBackend)
            backend.open_chord(*chord)
        publish_signals.confirm(self._jobs, {})
        return [job.message for job in self._jobs]

    def _start(self, sig: Signature, later: list[Signature]) -> None:
        kind, parts = sig["subtask_type"], canvas.parts_of(sig)
        if kind is None:
            self._send(sig, {"chain": later[::-1]} if later else {})
        elif kind == "chain":
            self._start(parts[0], parts[1:])
        elif kind == "chord":
            self._start_chord(parts[0], canvas.in_order([parts[1], *later]))
        else:
            for index, member in enumerate(parts):
                for tail in canvas.tails(member):
                    if "chord" not in tail["options"]:  # or it is counted in an outer chord's group
                        tail["options"] |= {"group_id": sig["options"]["task_id"], "group_index": index}
                self._start(member, [])

    def _start_chord(self, header: Signature, body: Signature) -> None:
        backend = self._broker.backend_for("A chord, or a step after a group,")
        if backend.chords is Chords.REFUSED:
            raise InvalidOption(
                f"A chord cannot use the backend {backend.location}. Use Redis or SQL, or store=."
            )
        group_id, tree, members = (
            header["options"]["task_id"],
            canvas.tree_of(header),
            list(canvas.tails(header)),
        )
        head = next(canvas.heads(body))
        carried = _as_body(body) | {"chord_size": len(members)}
        for index, member in enumerate(members):
            member["options"] |= {"chord": carried, "group_id": group_id, "group_index": index}
        for member in canvas.parts_of(header):
            self._start(member, [])
        if backend.chords is Chords.COUNTED:
            self._chords.append((group_id, len(members), tree))
        else:
            queue = self._sending.all_options(head).get("queue")
            unlock = canvas.call(CHORD_UNLOCK, (group_id, carried), {"result": tree[1]}, task_id=new_id())
            self._send(unlock, {"queue": queue, "countdown": self._broker.conf.result_chord_retry_interval})

    def _send(self, task: Signature, more: dict[str, Any]) -> None:
        task_id = task["options"]["task_id"]
        task["options"] = {"root_id": task_id} | self._lineage | task["options"] | more
        if call := self._sending.offer(task):
            options = self._sending.all_options(call)
            plan = plan_message(self._broker, call["task"], options, self._is_foreign)
            self._jobs.append(plan.job(_UNUSED_CODEC, task_id, call["args"], call["kwargs"]))
            self.first_ids.append(task_id)


def _as_body(body: Signature) -> Signature:
    """In the one form whose later steps a Celery worker will fail along with the chord."""
    first, *later = canvas.steps_of(body)
    if first["subtask_type"] is None:
        return first | {"options": first["options"] | ({"chain": later[::-1]} if later else {})}
    return body | {"options": {"task_id": canvas.tree_of(body)[0][0]}}
