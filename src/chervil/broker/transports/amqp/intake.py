"""The messages that one connection has taken from RabbitMQ, and the two ways in which it takes more.

Quick jobs are streamed: a consumer with a wide window has them pushed ahead of need. Slow ones are asked
for one by one, and so stay in the queue, in order of priority, until a slot is free. A queue that has
run dry gets a consumer with a window of one, only to announce its next message.
"""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import Struct

from chervil.broker.transports.amqp.messages import to_envelope
from chervil.broker.transports.amqp.session import Session
from chervil.broker.transports.protocol import SUSPECT_HEADER, Delivery, losses_in

COPY_HEADER = "chervil_copy"  # tells copies apart, which priorities and resends can bring out of order
_STREAM_FROM = 16  # free slots; for fewer slow jobs than this, messages are asked for
_WIDEST_WINDOW = 2_000
_LEAST_SHARE = 32  # of a window that many busy queues divide
_WORN_AFTER = 2  # redeliveries


class Receipt(Struct, gc=False):
    intake: Intake
    tag: int
    received_at: float
    is_copy: bool = False  # taken from a holding queue, and so in no consumer's window


class _Consumer(NamedTuple):
    tag: str
    window: int


class Intake:
    """For one thread at a time. After any error, close its session and make another."""

    def __init__(self, session: Session, is_thorough: bool) -> None:
        self.session = session
        self._is_thorough = is_thorough
        self.arrived: deque[Delivery] = deque()
        self.kept: dict[Delivery, float] = {}  # what the broker had no room to take back, and when it is due
        self.worn: list[
            Delivery
        ] = []  # redelivered again and again, which a quorum queue answers by dropping
        self.unacknowledged: dict[int, None] = {}  # tags, which rise
        self._channel = session.channel()
        self._consumers: dict[str, _Consumer] = {}
        self._next_window = 0
        self._dry: set[str] = set()  # found empty, and their consumers have brought nothing since

    def take(self, queues: Sequence[str], limit: int, free_slots: int) -> list[Delivery]:
        arrived = self.arrived
        self.session.read_arrived(lambda: len(arrived) >= limit)
        if limit > free_slots or limit >= _STREAM_FROM:
            self._stream(queues, limit, free_slots)
        else:
            self._ask(queues, limit)
        if len(self.unacknowledged) <= len(self.kept):
            self._make_sure(queues if self._is_thorough else self._busy(queues))
        return [arrived.popleft() for _ in range(min(limit, len(arrived)))]

    def take_copies(self, queue: str) -> Iterator[tuple[object, Receipt]]:
        """All that the queue has, each with its mark."""
        while (native := self._channel.basic_get(queue)) is not None:
            yield (native.headers or {}).get(COPY_HEADER), self._receipt(native, is_copy=True)

    def stop_consuming(self, queues: Iterable[str]) -> None:
        """When this returns, all that they pushed has arrived."""
        for queue in queues:
            if consumer := self._consumers.pop(queue, None):
                self._channel.basic_cancel(consumer.tag)
            self._dry.discard(queue)

    def acknowledge(self, tags: set[int]) -> None:
        # One frame covers the oldest, as far as there is no gap.
        if oldest := list(takewhile(tags.__contains__, self.unacknowledged)):
            self._channel.basic_ack(oldest[-1], multiple=True)
        for tag in tags.difference(oldest):
            self._channel.basic_ack(tag)
        for tag in tags:
            del self.unacknowledged[tag]

    def flush(self, queue: str) -> None:
        """A round trip to the queue, which waits behind all that was on its way in either direction."""
        self._channel.queue_declare(queue, passive=True)

    def _busy(self, queues: Sequence[str]) -> list[str]:
        return [queue for queue in queues if queue not in self._dry]

    def _stream(self, queues: Sequence[str], limit: int, free_slots: int) -> None:
        busy = self._busy(queues)
        whole = min(3 * limit, _WIDEST_WINDOW) if limit > free_slots else limit
        share = max(whole // (len(busy) or 1), min(whole, _LEAST_SHARE), free_slots)
        for queue in busy:
            if share > 1.5 * self._window_of(queue):
                self._consume(queue, share)

    def _ask(self, queues: Sequence[str], limit: int) -> None:
        self.stop_consuming([queue for queue in self._busy(queues) if self._window_of(queue) > 1])
        while len(self.arrived) < limit and (busy := self._busy(queues)):
            for queue in busy:
                self.stop_consuming([queue])  # what it brought fills its window for as long as that runs
                if len(self.arrived) >= limit:
                    return
                self._get(queue)

    def _make_sure(self, queues: Sequence[str]) -> None:
        """That these queues are empty, at a round trip each: a push may be on its way."""
        for queue in queues:
            self._get(queue)
            if self.arrived:
                return
        if queues:
            self.flush(queues[-1])  # "empty" can overtake the pushes that made it so

    def _get(self, queue: str) -> None:
        self._dry.add(queue)  # unless something arrives
        if (native := self._channel.basic_get(queue)) is not None:
            self._arrive(queue, native)
        elif queue not in self._consumers:
            self._consume(queue, 1)

    def _window_of(self, queue: str) -> int:
        return consumer.window if (consumer := self._consumers.get(queue)) else 0

    def _consume(self, queue: str, window: int) -> None:
        """A window is fixed when its consumer starts, and quorum queues have no other kind of limit."""
        if queue in self._consumers:
            self.stop_consuming([queue])
        if window != self._next_window:
            self._channel.basic_qos(0, window, False)
            self._next_window = window
        # Never an old tag: a quorum queue remembers a consumer until its deliveries are settled.
        self._consumers[queue] = consumer = _Consumer(f"chervil.{secrets.token_hex(6)}", window)
        self._channel.basic_consume(queue, consumer.tag, nowait=True, callback=partial(self._arrive, queue))

    def _arrive(self, queue: str, native: Any) -> None:
        headers = native.headers or {}
        is_suspect = native.delivery_info["redelivered"] or SUSPECT_HEADER in headers
        self._dry.discard(queue)
        self.arrived.append(
            Delivery(queue, to_envelope(native, queue), self._receipt(native), losses_in(headers), is_suspect)
        )
        if type(count := headers.get("x-delivery-count")) is int and count >= _WORN_AFTER:
            self.worn.append(self.arrived[-1])

    def _receipt(self, native: Any, is_copy: bool = False) -> Receipt:
        self.unacknowledged[native.delivery_tag] = None
        return Receipt(self, native.delivery_tag, time.monotonic(), is_copy)
