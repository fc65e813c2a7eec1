"""Notifications, which come over Redis's publish and subscribe."""

from __future__ import annotations

import ssl
import time
from collections.abc import Sequence

import hiredis

from chervil.exceptions import StoreUnavailable
from chervil.store.protocol import Topic
from chervil.store.records import Hints
from chervil.store.redis import wire
from chervil.store.redis.address import Address
from chervil.store.redis.connection import Link


class RedisListener:
    def __init__(
        self,
        link: Link,
        address: Address,
        topic: Topic,
        timeout: float,
        channel: str = "",
        more: Sequence[Topic] = (),
    ) -> None:
        channels = [channel] if channel else [address.channel_prefix + each for each in (topic, *more)]
        link.ask(("SUBSCRIBE", *channels))
        link.set_timeout(0)
        self._link = link
        self._location = address.location
        self._patience = timeout / 2
        self._heard_at = time.monotonic()
        self._pinged_at: float | None = None

    def fileno(self) -> int:
        return self._link.socket.fileno()

    def read(self) -> Hints:
        hints = Hints()
        try:
            self._drain(hints)
            self._check_pulse()
        except (OSError, hiredis.HiredisError) as error:
            raise StoreUnavailable(
                f"Lost the subscription to Redis at {self._location} ({error})."
            ) from error
        return hints

    def close(self) -> None:
        self._link.close()

    def _drain(self, hints: Hints) -> None:
        while True:
            try:
                reply = self._link.receive()
            except (BlockingIOError, ssl.SSLWantReadError):
                return
            if isinstance(reply, hiredis.ReplyError):
                raise reply
            self._heard_at, self._pinged_at = time.monotonic(), None
            self._hear(hints, reply)

    def _hear(self, hints: Hints, reply: list[bytes]) -> None:
        if reply[0] == b"message":
            wire.add_notification(hints, reply[2])

    def _check_pulse(self) -> None:
        now = time.monotonic()
        if self._pinged_at is not None:
            if now - self._pinged_at > self._patience:
                raise TimeoutError("it has gone silent")
        elif now - self._heard_at > self._patience:
            self._link.send(("PING",))
            self._pinged_at = now
