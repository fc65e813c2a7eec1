"""Messages that are set aside in `<queue>.dead`: how they are wrapped, listed and sent again."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from itertools import product
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from chervil.broker.protocol import Message
from chervil.broker.protocol.tasks import ENCRYPTION_HEADER, OWN_PREFIX, SIGNATURE_HEADER
from chervil.broker.routing import DEAD_SUFFIX, Route
from chervil.broker.transports import Consumer, Delivery, OutgoingMessage, Requeue
from chervil.client.batcher import stored_before
from chervil.client.settings import Settings
from chervil.codec import compress, decompress
from chervil.exceptions import ChervilError
from chervil.utils import units
from chervil.utils.redaction import brief, encodable

if TYPE_CHECKING:
    from chervil.broker.broker import Broker

log = logging.getLogger("chervil.worker")

_CONTENT_TYPE = "application/x-chervil-dead-letter"
_COMPRESSION_HEADER = "chervil_compression"
_LARGEST_ENVELOPE = 2**28
_REASON_LENGTH = 1_000
_LEASE_SECONDS = 60.0
_AT_A_TIME = 10


class DeadLetter(Struct, frozen=True):
    id: str | None
    task: str | None
    reason: str
    failed_at: datetime | None
    raw: bytes  # the message's envelope as it was received

    @classmethod
    def read(cls, envelope: bytes) -> DeadLetter:
        """Unwraps a dead letter. Any other message in the queue is returned as it is."""
        try:
            message = Message.from_envelope(envelope)
        except ChervilError:
            message = Message(b"")
        if message.content_type != _CONTENT_TYPE:
            return cls(message.headers.get("id"), message.headers.get("task"), "unknown", None, envelope)
        get = message.headers.get
        failed_at = units.moment(get("chervil_failed_at"))
        raw = message.body
        if get(_COMPRESSION_HEADER):
            with suppress(ChervilError):
                raw = decompress(raw, "zlib", _LARGEST_ENVELOPE)
        return cls(get("chervil_id"), get("chervil_task"), get("chervil_reason", ""), failed_at, raw)


def dead_letter(conf: Settings, queue: str, envelope: bytes, reason: BaseException) -> OutgoingMessage:
    """Wraps a message's bytes, valid or not, as a dead letter for `queue`."""
    now = int(time.time())
    text = "an encrypted error" if conf.encryption_keys else brief(reason, length=_REASON_LENGTH)
    headers: dict[str, Any] = {"chervil_reason": _printable(f"{type(reason).__name__}: {text}")}
    headers["chervil_failed_at"] = now
    if keep := units.time_limit("dead_letter_expires", conf.dead_letter_expires):
        headers["chervil_expires_at"] = now + int(keep)
    with suppress(ChervilError):
        own = Message.from_envelope(envelope).headers
        headers |= {f"chervil_{key}": _printable(own[key]) for key in ("task", "id") if key in own}
    return OutgoingMessage.of(
        Message(envelope, _CONTENT_TYPE, "binary", headers), Route.to(_dead_queue(queue))
    )


def is_dead_letter(outgoing: OutgoingMessage) -> bool:
    return Message.from_envelope(outgoing.envelope).content_type == _CONTENT_TYPE


def salvage_dead_letter(broker: Broker, refused: OutgoingMessage, refusal: Exception) -> None:
    """Retries a refused dead letter: compressed, in the default queue, then without its message."""
    whole = Message.from_envelope(refused.envelope)
    # Wrapping a message makes it a third larger, which compression takes back.
    packed = Message(
        compress(whole.body, "zlib")[0],
        _CONTENT_TYPE,
        "binary",
        whole.headers | {_COMPRESSION_HEADER: "zlib"},
    )
    bare = Message(b"", _CONTENT_TYPE, "binary", whole.headers)
    routes = dict.fromkeys((refused.route, Route.to(_dead_queue(broker.conf.task_default_queue))))
    task = f"{whole.headers.get('chervil_task')}[{whole.headers.get('chervil_id')}]"
    for message, route in product((packed, bare), routes):
        if not broker.transport.publish([OutgoingMessage.of(message, route)]):
            if message is bare:
                log.error(
                    "The dead letter of %s lacks its message, and cannot be replayed. %s", task, refusal
                )
            elif route != refused.route:
                log.warning("The dead letter of %s is in %s. %s", task, route.routing_key, refusal)
            return
    log.error("%s failed with %s, and has no dead letter. %s", task, whole.headers["chervil_reason"], refusal)


def oldest_letters(broker: Broker, queue: str, limit: int) -> list[DeadLetter]:
    """Lists the oldest dead letters. On RabbitMQ and SQS, reading moves them to the back."""
    with _borrowed(broker, queue, limit) as (_, deliveries):
        return [DeadLetter.read(delivery.envelope) for delivery in deliveries]


def replay(broker: Broker, queue: str, ids: Collection[str] | None, limit: int) -> list[DeadLetter]:
    """Sends dead letters to their queue again, all or those named. Unparsable ones stay."""
    with _borrowed(broker, queue, limit) as (consumer, deliveries):
        chosen: dict[Delivery, tuple[DeadLetter, OutgoingMessage]] = {}
        for delivery in deliveries:
            letter = DeadLetter.read(delivery.envelope)
            if (ids is None or letter.id in ids) and (outgoing := _reset_for_replay(letter, queue)):
                chosen[delivery] = letter, outgoing
        broker.forget_failures([letter.id for letter, _ in chosen.values() if letter.id])
        sent = list(chosen)
        try:
            broker.send([outgoing for _, outgoing in chosen.values()])
        except BaseException as error:  # the letters that did go must not be replayed again
            sent = stored_before(error, sent)
            raise
        finally:
            consumer.acknowledge(sent)
            gone = set(sent)
            deliveries[:] = [delivery for delivery in deliveries if delivery not in gone]
        return [letter for letter, _ in chosen.values()]


@contextmanager
def _borrowed(broker: Broker, queue: str, limit: int) -> Iterator[tuple[Consumer, list[Delivery]]]:
    dead = _dead_queue(queue)
    deliveries: list[Delivery] = []
    with closing(broker.transport.consumer([dead], _LEASE_SECONDS)) as consumer, closing(consumer.listen()):
        try:
            while room := min(limit - len(deliveries), _AT_A_TIME):
                if not (more := consumer.fetch([dead], room, room)):
                    break
                deliveries += more
            yield consumer, deliveries
        finally:
            consumer.hand_back([Requeue(delivery) for delivery in deliveries])


def _reset_for_replay(letter: DeadLetter, queue: str) -> OutgoingMessage | None:
    try:
        message = Message.copied_from(letter.raw)
    except ChervilError:
        return None
    message.headers = {
        key: value
        for key, value in message.headers.items()
        if not key.startswith(OWN_PREFIX) or key in (SIGNATURE_HEADER, ENCRYPTION_HEADER)
    }
    if message.headers.get("retries"):
        message.headers["retries"] = 0
    return OutgoingMessage.of(message, Route.to(queue.removesuffix(DEAD_SUFFIX)))


def _dead_queue(queue: str) -> str:
    return queue.removesuffix(DEAD_SUFFIX) + DEAD_SUFFIX


def _printable(value: object) -> str:
    return encodable(brief(value, length=_REASON_LENGTH))
