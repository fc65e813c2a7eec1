"""Any other transport of kombu's, a message at a time. What survives a crash is up to that transport."""

from __future__ import annotations

import heapq
import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kombu.transport import resolve_transport

from chervil.broker.routing import QueueSpec, Route, Topology
from chervil.broker.transports.connection import Line, kombu_connection, location_of
from chervil.broker.transports.protocol import (
    Delivery,
    Parcel,
    Refusals,
    Return,
    copy_of,
    losses_in,
    unroutable,
)
from chervil.broker.transports.ticker import Ticker
from chervil.client.failures import note_failure
from chervil.codec import json
from chervil.exceptions import ImproperlyConfigured, MessageRefused
from chervil.protocol import Message
from chervil.settings import Settings


class Session:
    def __init__(self, url: str, conf: Settings, **more: Any) -> None:
        self._connection = kombu_connection(url, conf, **more)
        self.channel = self._connection.channel()
        self._declared: set[str] = set()

    def declare(self, spec: QueueSpec) -> Any:
        if spec.name not in self._declared:
            self.channel.queue_declare(spec.name, durable=spec.durable, arguments=spec.arguments)
            for exchange, key in spec.bindings:
                self.channel.exchange_declare(exchange.name, exchange.type, durable=exchange.durable)
                self.channel.queue_bind(spec.name, exchange.name, key)
            self._declared.add(spec.name)
        return self.channel

    def close(self) -> None:
        with suppress(Exception):  # each transport has errors of its own
            self.channel.close()
            self._connection.release()


class KombuTransport:
    def __init__(self, url: str, conf: Settings, topology: Topology) -> None:
        scheme = url.partition("://")[0]
        try:
            resolve_transport(scheme.partition("+")[0])
        except (KeyError, ImportError) as error:
            raise ImproperlyConfigured(f"Kombu cannot serve a {scheme}:// broker: {error}") from error
        self.location = location_of(url)
        self.topology = topology
        self.line = Line(conf, self.location, lambda: Session(url, conf))
        self.poll_interval = float((conf.broker_transport_options or {}).get("polling_interval", 1.0))

    def publish(self, parcels: Sequence[Parcel]) -> Refusals:
        refused: Refusals = {}
        for index, parcel in enumerate(parcels):
            try:
                if refusal := self.line.attempt(lambda session: self._send(session, parcel)):  # noqa: B023
                    refused[index] = refusal
            except BaseException as error:
                sent = (earlier for earlier in range(index) if earlier not in refused)
                note_failure(error, sent, range(index, index + 1))
                raise
        return refused

    def loss_risk(self) -> None:
        return None

    def overflow_for(self, route: Route) -> None:
        return None

    def declare(self, queue: str) -> None:
        self.line.attempt(lambda session: self.channel_for(session, queue))

    def size(self, queue: str) -> int:
        return int(self.line.attempt(lambda session: self.channel_for(session, queue)._size(queue)))

    def purge(self, queue: str) -> int:
        return int(
            self.line.attempt(lambda session: self.channel_for(session, queue).queue_purge(queue)) or 0
        )

    def consumer(self, queues: Sequence[str], lease: float, is_thorough: bool = True) -> KombuConsumer:
        return KombuConsumer(self, queues, lease)

    def open_bus(self) -> None:
        return None

    def close(self) -> None:
        self.line.close()

    def channel_for(self, session: Session, queue: str) -> Any:
        return session.declare(self.topology.spec(queue))

    def _send(self, session: Session, parcel: Parcel) -> MessageRefused | None:
        route, message = parcel.route, json.loads(parcel.envelope)
        channel = self.channel_for(session, route.queue) if route.queue else session.channel
        if route.exchange.type == "fanout" and channel.supports_fanout:
            channel._put_fanout(route.exchange.name, message, route.routing_key)
            return None
        queues = channel._lookup(route.exchange.name, route.routing_key)
        for queue in queues:
            channel._put(queue, message)
        return None if queues else unroutable(route)


class KombuConsumer:
    """These transports cannot delay a message, so one that is not due is held here, as Celery holds it."""

    def __init__(self, transport: KombuTransport, queues: Sequence[str], lease: float) -> None:
        self._transport = transport
        self._queues = queues
        self._lease = lease
        self._delayed: list[tuple[float, int, Delivery]] = []
        self._numbers = itertools.count()
        self.poll_interval: float | None = transport.poll_interval

    def serve(self, queues: Sequence[str]) -> None:
        self._queues = queues

    def listen(self) -> Ticker:
        for queue in self._queues:
            self._transport.declare(queue)
        return Ticker(self._transport.poll_interval)

    def fetch(self, queues: Sequence[str], limit: int, free_slots: int) -> list[Delivery]:
        found: list[Delivery] = []
        while len(found) < limit and self.next_due() == 0:
            found.append(heapq.heappop(self._delayed)[2])
        for queue in queues:
            while len(found) < limit and (more := self._receive(queue, limit - len(found))):
                found += more
        return found

    def unfetch(self, deliveries: Sequence[Delivery]) -> None:
        self.hand_back([Return(delivery) for delivery in deliveries])

    def note_start(self, delivery: Delivery) -> None:
        """That is up to the transport."""

    def acknowledge(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            with suppress(KeyError):  # its channel has closed, and put it back
                delivery.receipt.ack()

    def hand_back(self, returns: Sequence[Return]) -> None:
        for each in returns:
            if each.delay > 0:
                heapq.heappush(
                    self._delayed, (time.monotonic() + each.delay, next(self._numbers), each.delivery)
                )
            else:
                self._transport.publish([copy_of(each.delivery, Route.to(each.delivery.queue))])
                self.acknowledge([each.delivery])

    def holds(self, delivery: Delivery) -> bool:
        return True

    def tend(self, held: Sequence[Delivery]) -> float:
        return self._lease / 5

    def has_lapsed(self, queues: Sequence[str]) -> bool:
        return False

    def next_due(self) -> float | None:
        return max(self._delayed[0][0] - time.monotonic(), 0) if self._delayed else None

    def close(self) -> None:
        self.unfetch([delivery for *_, delivery in self._delayed])
        self._delayed = []

    def _receive(self, queue: str, most: int) -> list[Delivery]:
        def get(session: Session) -> Any:
            return self._transport.channel_for(session, queue).basic_get(queue, no_ack=False)

        if (native := self._transport.line.attempt(get)) is None:
            return []
        body = native.body.encode() if isinstance(native.body, str) else native.body
        headers = native.headers or {}
        # Kombu has already undone any compression.
        headers.pop("compression", None)
        message = Message(body, native.content_type, native.content_encoding, headers, native.properties)
        return [Delivery(queue, message.to_envelope("", queue), native, losses_in(headers))]
