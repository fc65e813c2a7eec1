"""One connection to RabbitMQ, and messages between its form and the envelope."""

from __future__ import annotations

import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import amqp
from amqp.method_framing import frame_handler

from chervil.broker.routing import Exchange, QueueSpec
from chervil.broker.transports.connection import kombu_connection, location_of
from chervil.client.setup import store_options
from chervil.exceptions import ChervilError, EncodeError, StoreError
from chervil.protocol import Message
from chervil.settings import Settings

FAILURES = (OSError, amqp.AMQPError)

_PROPERTIES = frozenset(name for name, _ in amqp.Message.PROPERTIES)
_FRAME = struct.Struct(">BHI")
_READ_SIZE = 2**17
_UNREADABLE = "unreadable_properties"  # stands in for them, in a message that is then set aside
_CONTENT_HEADER, _BEFORE_PROPERTIES = 2, 12
# RabbitMQ's notes on a message's past. Sent back to it, they could make it drop the message as a cycle.
_HISTORY = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count")


class Session:
    def __init__(self, url: str, conf: Settings, heartbeat: float = 0) -> None:
        self.timeout = store_options(conf).timeout / 2
        self.connection = _connect(url, conf, heartbeat)
        self.connection.sock.settimeout(self.timeout)
        self._declared: set[str] = set()
        self._exchanges = {""}
        self._spare: Any = None

    def channel(self) -> Any:
        channel = self.connection.channel()
        channel.auto_decode = False
        return channel

    def ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        """On a channel of its own, since a refusal closes the channel."""
        self._spare = self._spare or self.channel()
        return getattr(self._spare, method)(*arguments, **options)

    def declare(self, spec: QueueSpec, again: bool = False) -> None:
        """What exists already is used as it is, even if its arguments differ."""
        if spec.name in self._declared and not again:
            return
        with suppress(amqp.PreconditionFailed):
            flags = {"durable": spec.durable, "auto_delete": spec.auto_delete}
            self.ask("queue_declare", spec.name, arguments=spec.arguments, **flags)
        for exchange, key in spec.bindings:
            self.declare_exchange(exchange, again)
            self.ask("queue_bind", spec.name, exchange.name, key)
        self._declared.add(spec.name)

    def declare_exchange(self, exchange: Exchange, again: bool = False) -> None:
        if (again or exchange.name not in self._exchanges) and not exchange.name.startswith("amq."):
            with suppress(amqp.PreconditionFailed):
                self.ask("exchange_declare", exchange.name, exchange.type, False, exchange.durable, False)
            self._exchanges.add(exchange.name)

    def read_arrived(self, is_enough: Callable[[], bool] = bool) -> None:
        """Many frames at a read, where py-amqp would make three system calls for each."""
        transport = self.connection.transport
        while not is_enough():
            transport.sock.settimeout(0)
            try:
                received = transport.sock.recv(_READ_SIZE)
            except (BlockingIOError, ssl.SSLWantReadError):
                return
            finally:
                transport.sock.settimeout(self.timeout)
            if not received:
                raise ConnectionResetError("the broker closed the connection")
            frames, transport._read_buffer = _whole_frames(transport._read_buffer + received)
            for frame in frames:
                self.connection.on_inbound_frame(frame)

    def close(self) -> None:
        """A broker that has blocked its publishers never answers, so the farewell is brief."""
        with suppress(*FAILURES, AttributeError):
            self.connection.sock.settimeout(0.2)
            self.connection.close()
        self.connection.collect()


def to_amqp(message: Message) -> Any:
    properties = {key: value for key, value in message.properties.items() if key in _PROPERTIES and value}
    if "priority" in properties:
        properties["priority"] = min(max(properties["priority"], 0), 255)
    properties |= {"content_type": message.content_type, "content_encoding": message.content_encoding}
    headers = {key: value for key, value in message.headers.items() if not key.startswith(_HISTORY)}
    native = amqp.Message(message.body, **{"delivery_mode": 2, **properties, "application_headers": headers})
    try:
        native._serialize_properties()  # so that one bad header cannot break off a batch
    except Exception as error:
        raise EncodeError(f"AMQP cannot carry the message's headers or properties: {error}") from error
    return native


def to_envelope(native: Any, queue: str) -> bytes:
    properties, body = dict(native.properties), bytes(native.body or b"")
    message = Message(
        body,
        properties.pop("content_type", None) or "application/json",
        properties.pop("content_encoding", None) or "utf-8",
        properties.pop("application_headers", None) or {},
        properties,
    )
    try:
        envelope = message.to_envelope("", queue)
        if b'"__type__"' in envelope:  # a header may only look like a tagged value
            Message.from_envelope(envelope)
    except ChervilError:
        return Message(body, headers={_UNREADABLE: ascii(native.properties)}).to_envelope("", queue)
    return envelope


def _whole_frames(data: bytes) -> tuple[list[tuple[int, int, bytes]], bytes]:
    """Each frame's kind, channel and contents, and then the start of the next."""
    frames, at = [], 0
    while (start := at + _FRAME.size) <= len(data):
        kind, channel, size = _FRAME.unpack_from(data, at)
        if start + size >= len(data):  # one byte more ends a frame
            break
        frames.append((kind, channel, data[start : start + size]))
        at = start + size + 1
    return frames, data[at:]


def _connect(url: str, conf: Settings, heartbeat: float) -> Any:
    options = {**(conf.broker_transport_options or {}), "confirm_publish": False, "frame_handler": _frames}
    *others, last = url.split(";")

    def establish(each: str) -> Any:
        timeout = store_options(conf).timeout / 2 / (len(others) + 1)
        settings = {"heartbeat": heartbeat, "transport_options": options, "connect_timeout": timeout}
        try:
            return kombu_connection(each, conf, **settings).transport.establish_connection()
        except (amqp.AccessRefused, amqp.NotAllowed) as error:
            raise StoreError(
                f"RabbitMQ at {location_of(each)} refused the login. Check the user, password and vhost."
            ) from error

    for each in others:
        with suppress(*FAILURES):
            return establish(each)
    return establish(last)


def _frames(connection: Any, callback: Any) -> Callable[[tuple[int, int, bytes]], Any]:
    """py-amqp gives up the connection at properties that it cannot read, and would meet them again."""
    on_frame = frame_handler(connection, callback)

    def on_any_frame(frame: tuple[int, int, bytes]) -> Any:
        kind, channel, data = frame
        try:
            return on_frame(frame)
        except (ValueError, OverflowError, RecursionError, amqp.FrameSyntaxError):
            if kind != _CONTENT_HEADER:
                raise
        kept = amqp.Message(application_headers={_UNREADABLE: data[_BEFORE_PROPERTIES:].hex()})
        return on_frame((kind, channel, data[:_BEFORE_PROPERTIES] + kept._serialize_properties()))

    return on_any_frame
