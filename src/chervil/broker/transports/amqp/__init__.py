"""RabbitMQ as a Celery broker, through kombu and py-amqp."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from chervil.broker.protocol import Message
from chervil.broker.routing import Route, Topology
from chervil.broker.transports.amqp.bus import AmqpBus
from chervil.broker.transports.amqp.connection import Session, to_amqp
from chervil.broker.transports.amqp.consumer import AmqpConsumer, Intake
from chervil.broker.transports.amqp.publisher import Publisher
from chervil.broker.transports.base import OutgoingMessage, Refusals
from chervil.broker.transports.kombu import Line, location_of
from chervil.client.settings import Settings
from chervil.exceptions import EncodeError, MessageRefused

_SHORTEST_DELAY_MS, _DELAY_LEVELS = 125, 24  # each level is twice the one before


class AmqpTransport:
    def __init__(self, url: str, conf: Settings, topology: Topology) -> None:
        self.location = location_of(url)
        self._url = url
        self._conf = conf
        self._topology = topology
        self._line = Line(conf, self.location, lambda: Publisher(url, conf, topology))
        self._delay_queues: dict[tuple[str, int], str] = {}

    def publish(self, parcels: Sequence[OutgoingMessage]) -> Refusals:
        refused: Refusals = {}
        messages = {}
        for index, parcel in enumerate(parcels):
            try:
                messages[index] = parcel.route, to_amqp(Message.from_envelope(parcel.envelope))
            except EncodeError as error:
                refused[index] = MessageRefused(str(error))
        return refused | self._line.attempt(lambda publisher: publisher.publish(messages))

    def loss_risk(self) -> None:
        return None

    def overflow_for(self, route: Route) -> Route | None:
        return None if route.exchange.name else self.delay_route(route.routing_key, 0.0)

    def delay_route(self, queue: str, seconds: float) -> Route:
        """To the longest wait that is not too long. Whoever gets the message then sends it on to the next."""
        level = min(int(math.log2(max(seconds * 1_000 / _SHORTEST_DELAY_MS, 1))), _DELAY_LEVELS)
        milliseconds = _SHORTEST_DELAY_MS << level
        if (queue, level) not in self._delay_queues:
            lifetime = {"x-message-ttl": milliseconds}
            spec = self._topology.add_expiring(f"{queue}.delay.{milliseconds}", queue, lifetime)
            # A queue cannot change its type, and a classic one under this name would lose messages.
            if self._line.attempt(lambda publisher: publisher.exists_otherwise(spec)):
                spec = self._topology.add_expiring(f"{queue}.delay.0{milliseconds}", queue, lifetime)
            self._delay_queues[queue, level] = spec.name
        return Route.to(self._delay_queues[queue, level])

    def connect(self) -> None:
        self._line.attempt(lambda _: None)

    def declare(self, queue: str) -> None:
        self._line.attempt(lambda session: session.declare(self._topology.spec(queue)))

    def size(self, queue: str) -> int:
        return int(self._ask_about(queue, "queue_declare", passive=True).message_count)

    def purge(self, queue: str) -> int:
        return int(self._ask_about(queue, "queue_purge"))

    def consumer(self, queues: Sequence[str], lease: float, is_thorough: bool = True) -> AmqpConsumer:
        def connect() -> Intake:
            return Intake(Session(self._url, self._conf, self._conf.broker_heartbeat or 0), is_thorough)

        return AmqpConsumer(self, self._topology, connect, queues, lease)

    def open_bus(self) -> AmqpBus:
        return AmqpBus(self._conf, self._url)

    def close(self) -> None:
        self._line.close()

    def _ask_about(self, queue: str, method: str, **options: Any) -> Any:
        self.declare(queue)
        return self._line.attempt(lambda session: session.ask(method, queue, **options))
