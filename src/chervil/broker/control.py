"""Celery's remote control and monitoring events, on a broker."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from chervil.broker.protocol import Message, Policy
from chervil.broker.protocol.control import (
    Clock,
    Command,
    Event,
    Reply,
    ReplyTo,
    call_fields,
    event,
    routing_key,
)
from chervil.broker.routing import Exchange
from chervil.broker.transports import Bus, OutgoingMessage, Subscription
from chervil.client.publish_signals import origin
from chervil.client.settings import Settings
from chervil.codec import find_serializer, json
from chervil.exceptions import ChervilError, ContentDisallowed, DecodeError, OperationalError

log = logging.getLogger("chervil.worker")

# A worker's supervisor reads commands, and runs no code of the application's: no pickle, nothing custom.
_PLAIN_SERIALIZERS = {
    "application/json": "json",
    "application/x-msgpack": "msgpack",
    "application/x-yaml": "yaml",
}
_EVENTS_A_MESSAGE = 500


class BrokerMailbox:
    def __init__(self, conf: Settings, bus: Bus, clock: Clock) -> None:
        self._bus = bus
        self._clock = clock
        self._commands = Exchange(f"{conf.control_exchange}.pidbox", "fanout", durable=False)
        self._replies = Exchange(f"reply.{conf.control_exchange}.pidbox", "direct", durable=False)
        accepted = [conf.accept_content] if isinstance(conf.accept_content, str) else conf.accept_content
        self._policy = Policy(["json", *accepted], conf.max_payload_bytes)
        # Celery's workers take commands only in what `accept_content` names.
        self._serializer = (
            conf.task_serializer if conf.task_serializer in _PLAIN_SERIALIZERS.values() else "json"
        )

    def tell(self, command: Command, expires: float = 0) -> int | None:
        message = self._message(command.body(), self._serializer, expires=expires)
        return self._bus.publish(self._commands, "", message)

    @contextmanager
    def ask(self, command: Command, timeout: float, plain_only: bool = False) -> Iterator[_Replies]:
        key, inbox = self._bus.inbox(self._replies, timeout)
        with closing(inbox):
            asked = replace(command, reply_to=ReplyTo(self._replies.name, key))
            yield _Replies(self, inbox, self.tell(asked, time.time() + timeout), plain_only)

    def listen(self, worker: str) -> Subscription:
        return self._bus.subscribe(self._commands, worker)

    def open_command(self, message: Message) -> Command:
        return Command.read(self.open(message, plain_only=True))

    def reply(self, asked_in: Message, command: Command, reply: Reply) -> None:
        if command.reply_to:
            message = self._message(reply, _PLAIN_SERIALIZERS[asked_in.content_type], ticket=command.ticket)
            self._bus.publish(self._replies, command.reply_to.routing_key, message)

    def open(self, message: Message, plain_only: bool) -> Any:
        if plain_only and message.content_type not in _PLAIN_SERIALIZERS:
            raise ContentDisallowed(
                f"A worker does not read commands in {message.content_type!r:.80}. Send them as JSON."
            )
        body = self._policy.load(self._policy.accept.admit(message.content_type), message.body)
        self._clock.tick(message.headers.get("clock"))
        return body

    def _message(self, body: object, serializer: str, **headers: Any) -> Message:
        found = find_serializer(serializer)
        headers["clock"] = self._clock.tick()
        properties = {"delivery_mode": 1, "priority": 0}
        return Message(found.dumps(body), found.content_type, found.content_encoding, headers, properties)


class _Replies:
    def __init__(
        self, mailbox: BrokerMailbox, inbox: Subscription, audience: int | None, plain_only: bool
    ) -> None:
        self._mailbox = mailbox
        self._inbox = inbox
        self._replies_due = audience or None  # a proxy may count nobody, though workers listen
        self._plain_only = plain_only

    @property
    def is_complete(self) -> bool:
        return self._replies_due is not None and self._replies_due <= 0

    def read(self, timeout: float) -> list[Reply]:
        replies = []
        for message in self._inbox.read(timeout):
            if self._replies_due is not None:
                self._replies_due -= 1
            try:
                if not isinstance(body := self._mailbox.open(message, self._plain_only), dict):
                    raise DecodeError("It names no worker.")
                replies.append(body)
            except ChervilError as error:
                log.warning("A worker's reply cannot be read. %s", error)
        return replies


class EventChannel:
    def __init__(self, conf: Settings, bus: Bus, clock: Clock) -> None:
        self.clock = clock
        self._bus = bus
        self._exchange = Exchange(conf.event_exchange, "topic")

    def send(self, events: list[Event]) -> None:
        """Publishes any number of task events, or one worker event."""
        for start in range(0, len(events), _EVENTS_A_MESSAGE):
            batch = events[start : start + _EVENTS_A_MESSAGE]
            key = routing_key(batch)
            body = json.dumps(batch if key == "task.multi" else batch[0], escape=False)
            headers = {"hostname": batch[0]["hostname"]}
            message = Message(body, headers=headers, properties={"delivery_mode": 1, "priority": 0})
            self._bus.publish(self._exchange, key, message)

    def send_task_sent(self, batch: Sequence[OutgoingMessage]) -> None:
        """Sends `task-sent` events. A failure is only logged, or the caller would send the tasks again."""
        hostname, events = origin(), []
        for outgoing in batch:
            with suppress(DecodeError, KeyError):  # protocol 1, or not a task at all
                headers, route = Message.from_envelope(outgoing.envelope).headers, outgoing.route
                fields = call_fields(headers["id"], headers["task"], headers)
                fields |= {
                    "queue": route.queue,
                    "exchange": route.exchange.name,
                    "routing_key": route.routing_key,
                }
                events.append(event("task-sent", hostname, self.clock.tick(), **fields))
        try:
            self.send(events)
        except OperationalError as error:
            log.warning("%d task-sent events were lost. %s", len(events), error)
