"""The bus on Redis, in kombu's layout: a channel for a broadcast, and a list with a binding for an inbox.

A caller that is killed cannot remove its binding. So the key of an inbox of ours says when it is no
longer needed, and later callers, and the workers that answered, clear it away.
"""

from __future__ import annotations

import math
import re
import secrets
import selectors
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from chervil.broker.protocol import Message
from chervil.broker.redis_client import ask_all
from chervil.broker.routing import Exchange, Route
from chervil.broker.transports.redis.layout import Layout
from chervil.client.settings import Settings
from chervil.client.setup import store_options
from chervil.exceptions import DecodeError, OperationalError
from chervil.store.records import Hints
from chervil.store.redis.address import Address
from chervil.store.redis.connection import Command, Link, RedisClient, RedisListener
from chervil.utils import units

_OUR_KEY = re.compile(rb"chervil-until-(\d+)-[0-9a-f]+")
_SWEEP_SECONDS = 1.0
_LONGEST_BLOCK_SECONDS = 0.1  # well inside any timeout of the connection


class RedisBus:
    def __init__(self, conf: Settings, address: Address, layout: Layout) -> None:
        self._options = store_options(conf)
        self._client = RedisClient(address, self._options)  # jobs never wait for its pool
        self._layout = layout
        self._reply_seconds = math.ceil(
            units.time_limit("control_queue_expires", conf.control_queue_expires) or 10
        )
        self._to_sweep: dict[Exchange, float] = {}

    def publish(self, exchange: Exchange, key: str, message: Message) -> int:
        envelope, layout = message.to_envelope(exchange.name, key), self._layout
        if exchange.type != "direct":
            return int(self._client.ask("PUBLISH", layout.channel(Route(None, key, exchange)), envelope))
        lists = [layout.list_key(queue) for queue in layout.bound_queues(self._client, exchange.name, key)]
        for each in lists:
            ask_all(self._client, [("LPUSH", each, envelope), ("EXPIRE", each, self._reply_seconds)])
        self._to_sweep.setdefault(exchange, time.monotonic() + _SWEEP_SECONDS)
        return len(lists)

    def subscribe(self, exchange: Exchange, name: str) -> _Broadcasts:
        channel = self._layout.channel(Route(None, "", exchange))
        return self._client.dial(
            lambda link: _Broadcasts(link, self._client, channel, self._options.timeout, self._tidy)
        )

    def inbox(self, exchange: Exchange, seconds: float) -> tuple[str, _Inbox]:
        now = self._now()
        self._sweep(exchange, now)
        key = f"chervil-until-{math.ceil(now + seconds) + 1}-{secrets.token_hex(12)}"
        ask_all(self._client, self._bindings("SADD", exchange, key))
        return key, _Inbox(self._client, self._list(exchange, key), partial(self._remove, exchange, key))

    def close(self) -> None:
        self._client.close()

    def _tidy(self) -> None:
        for exchange, due in list(self._to_sweep.items()):
            if due <= time.monotonic():
                del self._to_sweep[exchange]
                if self._sweep(exchange, self._now()):
                    self._to_sweep[exchange] = time.monotonic() + _SWEEP_SECONDS

    def _sweep(self, exchange: Exchange, now: float) -> bool:
        """Says whether any inbox of ours is left."""
        bindings = self._client.ask("SMEMBERS", self._layout.binding_key(exchange.name))
        ours = {found[0].decode(): int(found[1]) for each in bindings if (found := _OUR_KEY.match(each))}
        for key in [key for key, deadline in ours.items() if deadline < now]:
            self._remove(exchange, key)
            del ours[key]
        return bool(ours)

    def _remove(self, exchange: Exchange, key: str) -> None:
        ask_all(self._client, [*self._bindings("SREM", exchange, key), ("UNLINK", self._list(exchange, key))])

    def _bindings(self, verb: str, exchange: Exchange, key: str) -> list[Command]:
        return self._layout.binding_commands(verb, exchange, key, f"{key}.{exchange.name}")

    def _list(self, exchange: Exchange, key: str) -> str:
        return self._layout.list_key(f"{key}.{exchange.name}")

    def _now(self) -> float:
        return float(self._client.ask("TIME")[0])


class _Listener(RedisListener):
    envelopes: list[bytes]

    def _hear(self, hints: Hints, reply: list[bytes]) -> None:
        if reply[0] == b"message":
            self.envelopes.append(reply[2])


class _Broadcasts:
    def __init__(
        self, link: Link, client: RedisClient, channel: str, timeout: float, tidy: Callable[[], None]
    ) -> None:
        self._listener = _Listener(link, client.address, "work", timeout, channel)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._tidy = tidy

    def read(self, timeout: float) -> list[Message]:
        self._tidy()
        self._selector.select(timeout)
        self._listener.envelopes = []
        self._listener.read()
        return _messages(self._listener.envelopes)

    def close(self) -> None:
        self._selector.close()
        self._listener.close()


class _Inbox:
    def __init__(self, client: RedisClient, key: str, remove: Callable[[], None]) -> None:
        self._client = client
        self._key = key
        self._remove = remove

    def read(self, timeout: float) -> list[Message]:
        seconds = f"{min(max(timeout, 0.01), _LONGEST_BLOCK_SECONDS):.3f}"  # 0 would be for ever
        found = self._client.ask("BRPOP", self._key, seconds)
        return _messages(found[1:] if found else ())

    def close(self) -> None:
        with suppress(OperationalError):  # then it is swept away later
            self._remove()


def _messages(envelopes: Iterable[bytes]) -> list[Message]:
    messages = []
    for envelope in envelopes:
        with suppress(DecodeError):  # anyone may publish anything here
            messages.append(Message.from_envelope(envelope))
    return messages
