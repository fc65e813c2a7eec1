"""Takes messages from RabbitMQ's queues for a worker, and acknowledges or returns them."""

from __future__ import annotations

import logging
import secrets
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import amqp
from msgspec import Struct
from msgspec.structs import replace

from chervil.broker.routing import Route, Topology
from chervil.broker.transports.amqp.connection import FAILURES, Session, to_envelope
from chervil.broker.transports.base import SUSPECT_HEADER, Delivery, Return, copy_of, losses_in
from chervil.broker.transports.kombu import unavailable
from chervil.exceptions import MessageRefused, OperationalError
from chervil.store.records import Hints
from chervil.utils.threads import Waker

if TYPE_CHECKING:
    from chervil.broker.transports.amqp import AmqpTransport

# The messages that one connection has taken from RabbitMQ, and the two ways in which it takes more.
#
# Quick jobs are streamed: a consumer with a wide window has them pushed ahead of need. Slow ones are asked
# for one by one, and so stay in the queue, in order of priority, until a slot is free. A queue that has
# run dry gets a consumer with a window of one, only to announce its next message.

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


# A worker's hold on RabbitMQ queues.
#
# AMQP cannot renew a delivery, delay one, or count how often one was lost. Each of these is done by
# publishing a copy and then acknowledging the original. A copy that is to come back later waits in a
# queue whose messages expire into the queue that they came from. If the broker has no room for the copy, the
# worker keeps the message. It never rejects one, since a quorum queue drops what is rejected too often.
#
# A redelivery does not say that a task had started: Celery's workers return all that they prefetched in the
# same way. So it only makes a message suspect, and a suspect's start is written down before it happens.

log = logging.getLogger("chervil.worker")

_TEND_SECONDS = 0.1
_LOOK_SECONDS, _LOOKS_WHEN_STUCK = 0.04, 3  # about as long as a message may sit here while the worker is busy
_HOLDING_QUEUE_EXPIRES_MS = 7 * 86_400_000  # after its worker's death; also the longest wait for room
_COPIES_AT_A_TIME = 20  # all must be taken before the first expires
_RETRY_SECONDS = 1.0


class AmqpConsumer:
    poll_interval: float | None = None

    def __init__(
        self,
        transport: AmqpTransport,
        topology: Topology,
        connect: Callable[[], Intake],
        queues: Sequence[str],
        lease: float,
    ) -> None:
        self._transport = transport
        self._topology = topology
        self._connect = connect
        self._queues = queues
        self._lease = lease
        self._name = secrets.token_hex(6)
        self._lock = threading.RLock()
        self._waker = Waker()
        self._intake: Intake | None = None
        self._looks_without_progress = 0
        self._has_sent_back = False
        self._offer_kept_at = self._copy_kept_at = 0.0
        self._holding_queues: set[str] = set()

    def serve(self, queues: Sequence[str]) -> None:
        try:
            self._send_back(self._queues)
        finally:
            self._queues = queues

    def listen(self) -> _Listener:
        with self._lock:
            if self._intake is None:
                try:
                    self._intake = self._connect()
                except FAILURES as error:
                    raise unavailable(self._transport.location, error) from error
                with self._connected() as intake:
                    for queue in self._queues:
                        intake.session.declare(self._topology.spec(queue))
            self._transport.connect()  # renewals publish, and by then the broker may take no more connections
            return _Listener(self._intake.session.connection.sock, self._waker, self._read_hints)

    def fetch(self, queues: Sequence[str], limit: int, free_slots: int) -> list[Delivery]:
        with self._connected() as intake:
            if free_slots:  # or what is taken now may well come straight back
                self._looks_without_progress = 0
            now = time.monotonic()
            due = [each for each, due_at in intake.kept.items() if due_at <= now and each.queue in queues]
            for delivery in reversed(due[:limit]):
                del intake.kept[delivery]
                intake.arrived.appendleft(delivery)
            taken = intake.take(queues, limit, free_slots)
            if intake.worn:
                worn, intake.worn = intake.worn, []
                self._hold_copies(worn, is_started=False)  # whose count starts at none
            return taken

    def unfetch(self, deliveries: Sequence[Delivery]) -> None:
        with self._lock:
            if self._intake:
                self._intake.arrived.extendleft(filter(self.holds, reversed(deliveries)))

    def note_start(self, delivery: Delivery) -> None:
        self._renew([delivery])
        with self._connected() as intake:
            intake.flush(delivery.queue)  # so that the broker has the original's acknowledgement

    def acknowledge(self, deliveries: Sequence[Delivery]) -> None:
        with self._lock:
            if tags := {delivery.receipt.tag for delivery in deliveries if self.holds(delivery)}:
                self._looks_without_progress = 0
                with self._connected() as intake:
                    intake.acknowledge(tags)

    def hand_back(self, returns: Sequence[Return]) -> None:
        """A rejection would keep a message's place, but the next worker could not tell it from a crash."""
        with self._lock:
            returns = [each for each in returns if self.holds(each.delivery)]
            copies = [copy_of(each.delivery, self._way_back(each)) for each in returns]
            refused = self._transport.publish(copies) if copies else {}
            self.acknowledge([each.delivery for index, each in enumerate(returns) if index not in refused])
            if refused:
                self._keep([returns[index] for index in sorted(refused)], next(iter(refused.values())))

    def holds(self, delivery: Delivery) -> bool:
        receipt: Receipt = delivery.receipt
        return receipt.intake is self._intake and receipt.tag in receipt.intake.unacknowledged

    def tend(self, held: Sequence[Delivery]) -> float:
        if self._intake is None:
            return _TEND_SECONDS
        with self._connected() as intake:
            intake.session.read_arrived()
            intake.session.connection.heartbeat_tick()
            self._share_if_stuck(intake)
            if intake.arrived:
                self._waker.ring()  # this thread has read what would have woken the listener
        overdue = time.monotonic() - self._lease
        self._renew([delivery for delivery in held if delivery.receipt.received_at < overdue])
        if intake.kept:
            self._tend_kept()
        return _LOOK_SECONDS if intake.arrived else _TEND_SECONDS

    def has_lapsed(self, queues: Sequence[str]) -> bool:
        return False

    def next_due(self) -> float | None:
        with self._lock:
            kept = self._intake.kept if self._intake else {}
            times = [due_at for delivery, due_at in kept.items() if delivery.queue in self._queues]
        return max(min(times) - time.monotonic(), 0.0) if times else None

    def close(self) -> None:
        with self._lock:
            with suppress(OperationalError), self._connected() as intake:
                self._send_back(self._queues)
                self._offer_kept()
                for queue in self._holding_queues if not intake.unacknowledged else ():
                    intake.session.ask("queue_delete", queue)
            self._disconnect()

    @contextmanager
    def _connected(self) -> Iterator[Intake]:
        with self._lock:
            try:
                if self._intake is None:
                    raise ConnectionError("the connection was lost")
                yield self._intake
            except FAILURES as error:
                self._disconnect()
                raise unavailable(self._transport.location, error) from error

    def _disconnect(self) -> None:
        intake, self._intake = self._intake, None
        if intake:
            # The copies that we held are back in these queues, to be neither taken nor deleted.
            self._name, self._holding_queues = secrets.token_hex(6), set()
            intake.session.close()
            for deliveries in (intake.arrived, intake.kept, intake.worn):
                deliveries.clear()  # they refer to it, in a cycle that the collector does not see
            self._waker.ring()

    def _read_hints(self) -> Hints:
        with self._connected() as intake:
            self._waker.clear()
            intake.session.read_arrived()
            has_sent_back, self._has_sent_back = self._has_sent_back, False
            return Hints(anything=bool(intake.arrived or has_sent_back))

    def _keep(self, returns: Sequence[Return], refusal: MessageRefused) -> None:
        """As copies where that is possible, since an original fills its consumer's window."""
        with self._connected() as intake:
            now = time.monotonic()
            if not intake.kept and now >= self._offer_kept_at:
                log.warning("Messages wait in this worker until the broker takes them back. %s", refusal)
                self._offer_kept_at = now + self._lease
            intake.kept |= {each.delivery: now + each.delay for each in returns}
            self._tend_kept(may_offer=False)
            self._has_sent_back = True  # so that the worker asks when they are due
            self._waker.ring()

    def _tend_kept(self, may_offer: bool = True) -> None:
        with self._connected() as intake:
            now = time.monotonic()
            if may_offer and now >= self._offer_kept_at:
                self._offer_kept_at = now + self._lease
                self._offer_kept()
            stale = [
                each
                for each in intake.kept
                if not each.receipt.is_copy or each.receipt.received_at < now - self._lease
            ]
            if stale and now >= self._copy_kept_at and self._hold_copies(stale, is_started=False):
                self._copy_kept_at = now + _RETRY_SECONDS

    def _offer_kept(self) -> None:
        with self._connected() as intake:
            kept, intake.kept, now = intake.kept, {}, time.monotonic()
            try:
                self.hand_back([Return(delivery, due_at - now) for delivery, due_at in kept.items()])
            finally:
                intake.kept = {each: due_at for each, due_at in kept.items() if self.holds(each)}

    def _share_if_stuck(self, intake: Intake) -> None:
        """What was pushed to a worker that has stopped fetching goes back, for those that have room."""
        self._looks_without_progress = self._looks_without_progress + 1 if intake.arrived else 0
        if self._looks_without_progress > _LOOKS_WHEN_STUCK:
            self._send_back({delivery.queue for delivery in intake.arrived})
            self._has_sent_back = True  # no consumer is left to announce them
            self._waker.ring()

    def _send_back(self, queues: Iterable[str]) -> None:
        """Stops these queues pushing, and returns all that has not been fetched."""
        with self._connected() as intake:
            intake.stop_consuming(queues)
            self.hand_back([Return(delivery) for delivery in intake.arrived])
            intake.arrived.clear()

    def _way_back(self, returned: Return) -> Route:
        queue = returned.delivery.queue
        return self._transport.delay_route(queue, returned.delay) if returned.delay > 0 else Route.to(queue)

    def _renew(self, deliveries: Sequence[Delivery]) -> None:
        """Swaps deliveries for new ones, well before `consumer_timeout` would close the channel."""
        for delivery, refusal in self._hold_copies(deliveries, is_started=True).items():
            log.error("A task may run again, since no copy of its message can be held. %s", refusal)
            delivery.receipt.received_at = time.monotonic()

    def _hold_copies(
        self, deliveries: Sequence[Delivery], is_started: bool
    ) -> dict[Delivery, MessageRefused]:
        """Each copy is taken from a queue of our own. If we die, it expires from there into its old queue.

        Returns the deliveries that were left as they were.
        """
        left: dict[Delivery, MessageRefused] = {}
        waiting = list(deliveries)
        while waiting:
            with self._lock:
                some = list(filter(self.holds, waiting[:_COPIES_AT_A_TIME]))
                refused = self._swap_for_copies(some, is_started) if some else {}
            del waiting[:_COPIES_AT_A_TIME]
            if len(refused) < len(some):  # a length limit has room again, now that the others are taken
                waiting += refused
            else:
                left |= refused
        return left

    def _swap_for_copies(
        self, deliveries: list[Delivery], is_started: bool
    ) -> dict[Delivery, MessageRefused]:
        marks = [secrets.token_hex(8) for _ in deliveries]
        parcels = [
            copy_of(
                replace(each, losses=each.losses + is_started),
                self._holding_route(each.queue),
                {COPY_HEADER: mark},
            )
            for each, mark in zip(deliveries, marks, strict=True)
        ]
        refused = self._transport.publish(parcels)
        sent = [index for index in range(len(parcels)) if index not in refused]
        awaited: dict[object, Delivery] = {marks[index]: deliveries[index] for index in sent}
        with self._connected() as intake:
            spent = set()
            for holding in {parcels[index].route.routing_key for index in sent}:
                for mark, receipt in intake.take_copies(holding):
                    if delivery := awaited.pop(mark, None):
                        delivery.receipt, receipt = receipt, delivery.receipt
                    spent.add(receipt.tag)  # the original, or a copy that was sent twice
            intake.acknowledge(spent)
            if awaited:
                raise amqp.RecoverableChannelError("a message that was set aside has gone")
        return {deliveries[index]: refusal for index, refusal in refused.items()}

    def _holding_route(self, queue: str) -> Route:
        name = f"{queue}.held.{self._name}"
        lifetimes = {"x-message-ttl": int(self._lease * 1_000), "x-expires": _HOLDING_QUEUE_EXPIRES_MS}
        self._topology.add_expiring(name, queue, lifetimes)
        self._holding_queues.add(name)
        return Route.to(name)


class _Listener:
    """Readable when the connection is, or when the other thread has read from it."""

    def __init__(self, socket: Any, waker: Waker, read: Callable[[], Hints]) -> None:
        self._selector = selectors.DefaultSelector()
        for source in (socket, waker):
            self._selector.register(source.fileno(), selectors.EVENT_READ)
        self._read = read

    def fileno(self) -> int:
        return self._selector.fileno()  # type: ignore[attr-defined,no-any-return,unused-ignore]

    def read(self) -> Hints:
        return self._read()

    def close(self) -> None:
        self._selector.close()
