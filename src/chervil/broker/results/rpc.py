"""Results as messages, sent to a queue of the process that made the call."""

from __future__ import annotations

import os
import threading
import uuid
from collections.abc import Sequence

from chervil.broker.protocol import Message
from chervil.broker.results import BackendConfig, Chords, EncodedResult, ResultBackend
from chervil.broker.routing import QueueSpec, Route
from chervil.broker.transports import Consumer, OutgoingMessage
from chervil.exceptions import ChervilError, OperationalError
from chervil.store.protocol import Listener
from chervil.store.records import MAX_BATCH_JOBS

_MOST_KEPT = 100_000  # results that have arrived; past this, the oldest are dropped
_LEASE_SECONDS = 60.0
_QUEUE_SECONDS = 86_400


class RpcBackend(ResultBackend):
    chords = Chords.REFUSED
    _queue: str | None
    _consumer: Consumer | None

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._transport = config.transport
        self._topology = config.topology
        self._queue_expires = self.expires or _QUEUE_SECONDS  # since a caller that dies leaves its queue
        self._reset()

    def reply_to(self) -> str:
        if self._pid != os.getpid():
            self._reset()
        if self._queue is None:
            with self._lock:
                name = self._queue or str(uuid.uuid4())
                self._topology.add(QueueSpec(name, (), {"x-expires": self._queue_expires * 1_000}))
                self._transport.declare(name)
                self._queue = name
        return self._queue

    def write(self, results: Sequence[EncodedResult]) -> None:
        serializer = self.format.serializer
        batch = []
        for each in results:
            if each.reply_to:
                properties = {"correlation_id": each.id, "delivery_mode": 1}
                message = Message(
                    each.data, serializer.content_type, serializer.content_encoding, {}, properties
                )
                batch.append(OutgoingMessage.of(message, Route(None, each.reply_to), self._queue_expires))
        for refusal in self._transport.publish(batch).values() if batch else ():
            raise self.refused(str(refusal).rstrip("."))

    def read(self, ids: Sequence[str], watch: bool = False) -> list[bytes | None]:
        queue = self.reply_to()
        with self._lock:
            try:
                self._collect(queue)
            except OperationalError:  # an idle connection misses its heartbeats, and is closed
                self._consumer = None
                self._collect(queue)
            return [self._arrived.get(each) for each in ids]

    def forget(self, ids: Sequence[str]) -> None:
        for each in ids:
            self._arrived.pop(each, None)

    def listen(self) -> Listener:
        queue = self.reply_to()
        with self._lock:
            return self._connected(queue).listen()

    def close(self) -> None:
        if self._consumer and self._pid == os.getpid():
            self._consumer.close()
        self._consumer = None

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._queue = None
        self._consumer = None
        self._arrived: dict[str, bytes] = {}

    def _connected(self, queue: str) -> Consumer:
        if self._consumer is None:
            self._consumer = self._transport.consumer([queue], _LEASE_SECONDS)
            self._consumer.listen().close()
        return self._consumer

    def _collect(self, queue: str) -> None:
        consumer = self._connected(queue)
        while deliveries := consumer.fetch([queue], MAX_BATCH_JOBS, 0):
            for delivery in deliveries:
                try:
                    message = Message.from_envelope(delivery.envelope)
                except ChervilError:
                    continue
                self._arrived[str(message.properties.get("correlation_id"))] = message.body
            consumer.acknowledge(deliveries)
        while len(self._arrived) > _MOST_KEPT:
            del self._arrived[next(iter(self._arrived))]
