"""Checks a call's options, and turns them into all of a message but its id and arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from chervil.broker.hub import Broker
from chervil.broker.routing import Route
from chervil.broker.transports.protocol import Parcel
from chervil.client import publishing
from chervil.client.links import LINK_OPTIONS
from chervil.client.options import JobOptions
from chervil.client.plan import CALL_OPTIONS, Plan, read_job_options
from chervil.codec import Codec
from chervil.common import units
from chervil.exceptions import InvalidOption
from chervil.protocol import TaskMessage
from chervil.settings.routes import queue_for
from chervil.signals import after_task_publish, before_task_publish
from chervil.store.records import NewJob

RECORD_OPTIONS = LINK_OPTIONS | {
    "lifo",
    "connection",
    "stall_timeout",
    "keep_completed_age",
    "keep_completed_count",
}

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

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Parcel).decode


class MessagePlan(Plan, kw_only=True):
    """Its jobs are messages, each with a packed `Parcel` as its payload."""

    broker: Broker
    route: Route
    template: TaskMessage
    template_options: bytes  # a receiver of `before_task_publish` may give a call others

    def job(
        self, codec: Codec, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any], quietly: bool = False
    ) -> NewJob:
        if (before_task_publish.receivers or after_task_publish.receivers) and not quietly:
            return publishing.announced_job(self, codec, job_id, args, kwargs)
        payload = _pack(self.parcel(job_id, args, kwargs))
        return NewJob(job_id, self.queue, self.name, payload, self.options, 0, self.keep, self.keep_dead)

    def parcel(self, task_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Parcel:
        template, backend = self.template, self.broker.backend
        if backend and self.keep and not backend.takes_id(task_id):
            raise InvalidOption(
                f"The backend {backend.location} cannot keep a result under the id {task_id!r:.80}. "
                "Use a shorter one, with no spaces or control characters."
            )
        if self.options != self.template_options:
            template = _with_options(template, JobOptions.decode(self.options))
        task = replace(
            template,
            id=task_id,
            args=args,
            kwargs=kwargs,
            origin=publishing.origin(),
            reply_to=template.reply_to or (backend.reply_to() if backend and self.keep else None),
        )
        return Parcel.of(self.broker.tasks.build(task, self.serializer, self.compression), self.route)


def is_message(job: NewJob) -> bool:
    """No record is kept for no time at all when it fails."""
    return job.keep_dead == 0


def parcel_of(job: NewJob) -> Parcel:
    return _unpack(job.payload)


def refuse_record_options(options: Mapping[str, Any]) -> None:
    for option in sorted(RECORD_OPTIONS.intersection(options)):
        if options[option] is not None:
            raise InvalidOption(
                f"{option} needs a job record, and a broker keeps none. Pass store= to the app."
            )


def plan_message(
    broker: Broker, name: str, options: Mapping[str, Any], is_foreign: bool = False
) -> MessagePlan:
    """The options of a foreign signature were checked by whoever made it, and may be newer than ours."""
    conf, get = broker.conf, options.get
    refuse_record_options(options)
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
    route, encoded = broker.topology.route(options), read.encode()
    return MessagePlan(
        broker=broker,
        route=route,
        template=_with_options(template, read),
        template_options=encoded,
        name=name,
        queue=route.queue or route.routing_key,
        options=encoded,
        priority=0,
        keep=0.0 if is_ignored else 1.0,
        keep_dead=0.0,
        delay=0.0,
        eta=None,
        lifo=False,
        links=None,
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
