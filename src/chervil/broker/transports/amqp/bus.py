"""The bus on RabbitMQ. Its queues are exclusive, so each goes with its connection."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from chervil.broker.protocol import Message
from chervil.broker.routing import Exchange
from chervil.broker.transports.amqp.connection import FAILURES, Session, to_amqp, to_envelope
from chervil.broker.transports.kombu import Line, location_of, unavailable
from chervil.client.settings import Settings
from chervil.exceptions import ChervilError
from chervil.utils import units


class _Publisher(Session):
    def __init__(self, url: str, conf: Settings) -> None:
        super().__init__(url, conf)
        self._channel = self.channel()

    def publish(self, exchange: Exchange, key: str, native: Any) -> None:
        self.declare_exchange(exchange)
        self._channel.basic_publish_confirm(native, exchange.name, key, confirm_timeout=self.timeout)


class AmqpBus:
    def __init__(self, conf: Settings, url: str) -> None:
        self._conf = conf
        self._url = url
        self._line = Line(conf, location_of(url), lambda: _Publisher(url, conf))

    def publish(self, exchange: Exchange, key: str, message: Message) -> None:
        native = to_amqp(message)
        self._line.attempt(lambda publisher: publisher.publish(exchange, key, native))

    def subscribe(self, exchange: Exchange, name: str) -> _Subscription:
        # Workers may share a name, which an exclusive queue would not allow.
        return _Subscription(self._url, self._conf, exchange, f"{name[:200]}.{secrets.token_hex(6)}")

    def inbox(self, exchange: Exchange, seconds: float) -> tuple[str, _Subscription]:
        key = secrets.token_hex(16)
        return key, _Subscription(self._url, self._conf, exchange, key)

    def close(self) -> None:
        self._line.close()


class _Subscription:
    def __init__(self, url: str, conf: Settings, exchange: Exchange, key: str) -> None:
        self._location = location_of(url)
        self._arrived: list[Message] = []
        self._session: Session | None = None
        queue = f"{key}.{exchange.name}"
        lifetime = units.time_limit("control_queue_ttl", conf.control_queue_ttl)
        arguments = {"x-message-ttl": int(lifetime * 1_000)} if lifetime else {}
        with self._reaching():
            self._session = session = Session(url, conf, conf.broker_heartbeat or 0)
            session.declare_exchange(exchange)
            channel = session.channel()
            channel.queue_declare(queue, exclusive=True, auto_delete=True, arguments=arguments)
            channel.queue_bind(queue, exchange.name, key)
            channel.basic_consume(queue, no_ack=True, callback=self._arrive)

    def read(self, timeout: float) -> list[Message]:
        assert self._session is not None
        with self._reaching():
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
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            self.close()
            raise unavailable(self._location, error) from error
