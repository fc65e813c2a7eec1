"""RabbitMQ as a Celery broker, through kombu and py-amqp."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from chervil.broker.protocol import Message
from chervil.broker.routing import Exchange, Route, Topology
from chervil.broker.transports import OutgoingMessage, Refusals, Transport
from chervil.broker.transports.amqp.connection import FAILURES, Session, to_amqp, to_envelope
from chervil.broker.transports.amqp.consumer import AmqpConsumer, Receiver
from chervil.broker.transports.amqp.publisher import Publisher
from chervil.broker.transports.kombu import SessionManager, location_of, unavailable
from chervil.client.settings import Settings
from chervil.exceptions import ChervilError, EncodeError, MessageRefused
from chervil.utils import units

_SHORTEST_DELAY_MS, _DELAY_LEVELS = 125, 24  # each level is twice the one before


class AmqpTransport(Transport):
    def __init__(self, url: str, conf: Settings, topology: Topology) -> None:
        self.location = location_of(url)
        self._url = url
        self._conf = conf
        self._topology = topology
        self._sessions = SessionManager(conf, self.location, lambda: Publisher(url, conf, topology))
        self._delay_queues: dict[tuple[str, int], str] = {}

    def publish(self, batch: Sequence[OutgoingMessage]) -> Refusals:
        refused: Refusals = {}
        messages = {}
        for index, outgoing in enumerate(batch):
            try:
                messages[index] = outgoing.route, to_amqp(Message.from_envelope(outgoing.envelope))
            except EncodeError as error:
                refused[index] = MessageRefused(str(error))
        return refused | self._sessions.attempt(lambda publisher: publisher.publish(messages))

    def overflow_for(self, route: Route) -> Route | None:
        return None if route.exchange.name else self.delay_route(route.routing_key, 0.0)

    def delay_route(self, queue: str, seconds: float) -> Route:
        """Routes to the longest delay queue within `seconds`. The next receiver delays it for the rest."""
        level = min(int(math.log2(max(seconds * 1_000 / _SHORTEST_DELAY_MS, 1))), _DELAY_LEVELS)
        milliseconds = _SHORTEST_DELAY_MS << level
        if (queue, level) not in self._delay_queues:
            lifetime = {"x-message-ttl": milliseconds}
            spec = self._topology.add_expiring(f"{queue}.delay.{milliseconds}", queue, lifetime)
            # A queue cannot change its type, and a classic one under this name would lose messages.
            if self._sessions.attempt(lambda publisher: publisher.exists_otherwise(spec)):
                spec = self._topology.add_expiring(f"{queue}.delay.0{milliseconds}", queue, lifetime)
            self._delay_queues[queue, level] = spec.name
        return Route.to(self._delay_queues[queue, level])

    def connect(self) -> None:
        self._sessions.attempt(lambda _: None)

    def declare(self, queue: str) -> None:
        self._sessions.attempt(lambda session: session.declare(self._topology.spec(queue)))

    def size(self, queue: str) -> int:
        return int(self._call_on_queue(queue, "queue_declare", passive=True).message_count)

    def purge(self, queue: str) -> int:
        return int(self._call_on_queue(queue, "queue_purge"))

    def consumer(self, queues: Sequence[str], lease: float, is_thorough: bool = True) -> AmqpConsumer:
        def connect() -> Receiver:
            return Receiver(Session(self._url, self._conf, self._conf.broker_heartbeat or 0), is_thorough)

        return AmqpConsumer(self, self._topology, connect, queues, lease)

    def open_bus(self) -> AmqpBus:
        return AmqpBus(self._conf, self._url)

    def close(self) -> None:
        self._sessions.close()

    def _call_on_queue(self, queue: str, method: str, **options: Any) -> Any:
        self.declare(queue)
        return self._sessions.attempt(lambda session: session.ask(method, queue, **options))


class _BusPublisher(Session):
    def __init__(self, url: str, conf: Settings) -> None:
        super().__init__(url, conf)
        self._channel = self.channel()

    def publish(self, exchange: Exchange, key: str, native: Any) -> None:
        self.declare_exchange(exchange)
        self._channel.basic_publish_confirm(native, exchange.name, key, confirm_timeout=self.timeout)


class AmqpBus:
    """The bus on RabbitMQ. Its queues are exclusive, so each is deleted when its connection closes."""

    def __init__(self, conf: Settings, url: str) -> None:
        self._conf = conf
        self._url = url
        self._sessions = SessionManager(conf, location_of(url), lambda: _BusPublisher(url, conf))

    def publish(self, exchange: Exchange, key: str, message: Message) -> None:
        native = to_amqp(message)
        self._sessions.attempt(lambda publisher: publisher.publish(exchange, key, native))

    def subscribe(self, exchange: Exchange, name: str) -> _Subscription:
        # Workers may share a name, which an exclusive queue would not allow.
        return _Subscription(self._url, self._conf, exchange, f"{name[:200]}.{secrets.token_hex(6)}")

    def inbox(self, exchange: Exchange, seconds: float) -> tuple[str, _Subscription]:
        key = secrets.token_hex(16)
        return key, _Subscription(self._url, self._conf, exchange, key)

    def close(self) -> None:
        self._sessions.close()


class _Subscription:
    def __init__(self, url: str, conf: Settings, exchange: Exchange, key: str) -> None:
        self._location = location_of(url)
        self._arrived: list[Message] = []
        self._session: Session | None = None
        queue = f"{key}.{exchange.name}"
        lifetime = units.time_limit("control_queue_ttl", conf.control_queue_ttl)
        arguments = {"x-message-ttl": int(lifetime * 1_000)} if lifetime else {}
        with self._translating_errors():
            self._session = session = Session(url, conf, conf.broker_heartbeat or 0)
            session.declare_exchange(exchange)
            channel = session.channel()
            channel.queue_declare(queue, exclusive=True, auto_delete=True, arguments=arguments)
            channel.queue_bind(queue, exchange.name, key)
            channel.basic_consume(queue, no_ack=True, callback=self._arrive)

    def read(self, timeout: float) -> list[Message]:
        assert self._session is not None
        with self._translating_errors():
            self._session.connection.heartbeat_tick()
            if not self._arrived:
                with suppress(TimeoutError):
                    self._session.connection.drain_events(timeout=timeout)
            self._session.read_arrived()
        arrived, self._arrived = self._arrived, []
        return arrived

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()

    def _arrive(self, native: Any) -> None:
        with suppress(ChervilError):  # anyone may publish anything here
            self._arrived.append(Message.from_envelope(to_envelope(native, "")))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            self.close()
            raise unavailable(self._location, error) from error
