"""Messages that reach whoever listens now, and are not kept: commands, replies and events."""

from __future__ import annotations

from typing import Protocol

from chervil.broker.routing import Exchange
from chervil.broker.transports import broker_url
from chervil.broker.transports.protocol import Transport
from chervil.protocol import Message
from chervil.settings import Settings


class Subscription(Protocol):
    """For one thread. After any error, close it and subscribe again."""

    def read(self, timeout: float) -> list[Message]:
        """Waits for the first message. It may give up sooner."""

    def close(self) -> None: ...


class Bus(Protocol):
    """Safe across threads and forks. A call that cannot reach the broker raises `StoreUnavailable`."""

    def publish(self, exchange: Exchange, key: str, message: Message) -> int | None:
        """Returns how many will hear it, if the broker says."""

    def subscribe(self, exchange: Exchange, name: str) -> Subscription:
        """To everything on a fanout exchange."""

    def inbox(self, exchange: Exchange, seconds: float) -> tuple[str, Subscription]:
        """A new key on a direct exchange. It is needed for `seconds`, and goes even if we are killed."""

    def close(self) -> None: ...


def open_bus(conf: Settings, transport: Transport) -> Bus | None:
    """None for a broker that cannot broadcast. Makes no connection."""
    match type(transport).__name__:  # importing a transport needs its extra
        case "RedisTransport":
            from chervil.broker.bus.redis import RedisBus

            return RedisBus(conf, transport)
        case "AmqpTransport":
            from chervil.broker.bus.amqp import AmqpBus

            return AmqpBus(conf, broker_url(conf))
    return None
