"""Amazon SQS. Kombu finds queues and credentials; deliveries are batched, renewed and delayed here."""

from __future__ import annotations

import logging
import math
import time
import uuid
from binascii import a2b_base64
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import boto3  # noqa: F401  # kombu would notice that it is missing only when it connects
from botocore.exceptions import ClientError, ParamValidationError
from kombu.transport.SQS import (  # type: ignore[attr-defined]  # older kombu has them only here
    AccessDeniedQueueException,
    UndefinedQueueException,
)
from msgspec import Struct

from chervil.broker.protocol import Message
from chervil.broker.results import ResultBackend
from chervil.broker.routing import DEAD_SUFFIX, Route
from chervil.broker.transports import Delivery, OutgoingMessage, Requeue, copy_of, losses_in
from chervil.broker.transports.kombu import (
    KombuConsumer,
    KombuSession,
    KombuTransport,
    SessionManager,
    unavailable,
)
from chervil.codec import json
from chervil.exceptions import ChervilError, DecodeError, MessageRefused
from chervil.store.common import PollListener
from chervil.utils.redaction import redact

log = logging.getLogger("chervil.worker")

_BATCH = 10
_LONGEST_DELAY = 900  # a longer wait is made of several
_LONG_POLLS = 5  # at the most, while a queue's count says that it has messages
_GIVE_UP_AFTER = 0.6  # of a lease, which leaves time to stop a task before its message is visible
# The starts of the codes with which SQS objects to one message or one queue, and will again.
_REFUSALS = (
    "413",
    "AccessDenied",
    "InvalidAttribute",
    "InvalidMessageContents",
    "InvalidParameter",
    "KMS.AccessDenied",
    "KMS.Disabled",
    "KMS.NotFound",
    "MessageNotInflight",
    "MissingParameter",
    "ReceiptHandleIsInvalid",
    "RequestEntityTooLarge",
    "UnsupportedOperation",
)
_NO_SUCH_QUEUE = ("NonExistentQueue", "QueueDoesNotExist")
_NOT_OURS = ("MessageNotInflight", "ReceiptHandleIsInvalid")
_DEDUPLICATION_ID = "MessageDeduplicationId"
_BEFORE_SEND = "before-parameter-build.sqs.SendMessage"
_STARTED = "chervil-started-"


class _Receipt(Struct, gc=False):
    message_id: str
    handle: str
    renewed_at: float
    is_lost: bool = False


class SqsTransport(KombuTransport):
    def purge(self, queue: str) -> int:
        """Counts the messages first, since kombu's count adds up ten readings of the queue's size."""
        size = self.size(queue)
        super().purge(queue)
        return size

    def consumer(self, queues: Sequence[str], lease: float, is_thorough: bool = True) -> SqsConsumer:
        """Renewals have a connection of their own, and give up in time for another try."""
        options = dict(self._conf.broker_transport_options or {})
        timeouts = {"connect_timeout": lease / 4, "read_timeout": lease / 4, "retries": {"max_attempts": 0}}
        options["client-config"] = (options.get("client-config") or {}) | timeouts
        sessions = SessionManager(
            self._conf, self.location, lambda: KombuSession(self._url, self._conf, transport_options=options)
        )
        return SqsConsumer(self, queues, lease, sessions, is_thorough)

    def _sender(self, outgoing: OutgoingMessage) -> Callable[[KombuSession], MessageRefused | None]:
        """A FIFO queue drops a resend that has the first try's id, where kombu would make a new one.

        The id stays out of the message, or the task's retries would inherit it, and be dropped too.
        """
        queue, send = outgoing.route.queue or "", super()._sender(outgoing)
        if not queue.endswith(".fifo") or _DEDUPLICATION_ID in json.loads(outgoing.envelope)["properties"]:
            return send
        stamp = str(uuid.uuid4())

        def add_stamp(params: dict[str, Any], **_: Any) -> None:
            params[_DEDUPLICATION_ID] = stamp

        def send_stamped(session: KombuSession) -> MessageRefused | None:
            try:
                events = session.channel.sqs(queue=session.channel.canonical_queue_name(queue)).meta.events
            except UndefinedQueueException:
                return send(session)  # which words the refusal
            events.register(_BEFORE_SEND, add_stamp)
            try:
                return send(session)
            finally:
                events.unregister(_BEFORE_SEND, add_stamp)

        return send_stamped

    def _send(self, session: KombuSession, outgoing: OutgoingMessage) -> MessageRefused | None:
        try:
            return super()._send(session, outgoing)
        except ClientError as error:
            if _code(error) in _NO_SUCH_QUEUE and not session.channel.predefined_queues:
                session.channel._queue_cache.clear()  # so that the next try makes the queue again
                raise
            if not _code(error).startswith(_REFUSALS + _NO_SUCH_QUEUE):
                raise
            reason = str(error)
        except (UndefinedQueueException, AccessDeniedQueueException, ParamValidationError) as error:
            reason = str(error)
        return MessageRefused(
            f"SQS does not take the message for {outgoing.route.routing_key!r}: {redact(reason)[:500]}"
        )


class SqsConsumer(KombuConsumer):
    def __init__(
        self,
        transport: SqsTransport,
        queues: Sequence[str],
        lease: float,
        renewals: SessionManager[KombuSession],
        is_thorough: bool,
    ) -> None:
        super().__init__(transport, queues, lease)
        self._renewals = renewals
        self._is_thorough = is_thorough
        self._held: dict[str, Delivery] = {}  # by the message's id
        self._starts: ResultBackend | None = None

    def listen(self) -> PollListener:
        self._renewals.attempt(lambda _: None)
        return super().listen()

    def fetch(self, queues: Sequence[str], limit: int, free_slots: int) -> list[Delivery]:
        """A short poll asks only some of SQS's servers. Before a caller stops, a long one asks all."""
        found = super().fetch(queues, limit, free_slots)
        if found or not (self._is_thorough and free_slots):
            return found
        is_running_tasks = len(self._held) > len(self._delayed)  # then its worker will ask again
        for queue in queues:
            for _ in range(_LONG_POLLS if queue.endswith(DEAD_SUFFIX) or not is_running_tasks else 0):
                if found := self._receive(queue, limit, wait_seconds=1):
                    return found
                if not self._transport.size(queue):
                    break
        return []

    def note_starts_in(self, backend: ResultBackend) -> None:
        self._starts = backend

    def note_start(self, delivery: Delivery) -> None:
        if self._starts:
            self._starts.write_note(_STARTED + delivery.receipt.message_id, delivery.losses + 1)

    def acknowledge(self, deliveries: Sequence[Delivery]) -> None:
        self._finish("delete_message", deliveries)

    def hand_back(self, returns: Sequence[Requeue]) -> None:
        """Sends each message again as a copy, since another receipt of the original would count as a loss."""
        for each in returns:
            if self._held.get(each.delivery.receipt.message_id) is not each.delivery:
                continue  # it is lost, or went back before an outage broke off this call
            is_delayed = each.delay > 0
            # A FIFO queue delays no single message.
            if not (is_delayed and each.delivery.queue.endswith(".fifo")) and self._send_copy(each):
                self.acknowledge([each.delivery])
            elif is_delayed:
                super().hand_back([each])
            else:
                self._finish("change_message_visibility", [each.delivery], VisibilityTimeout=0)

    def holds(self, delivery: Delivery) -> bool:
        return not delivery.receipt.is_lost

    def maintain(self, held: Sequence[Delivery]) -> float:
        everything, now = list(self._held.values()), time.monotonic()
        failed = self._call_for_each(
            self._renewals, "change_message_visibility", everything, VisibilityTimeout=math.ceil(self._lease)
        )
        for delivery in everything:
            receipt: _Receipt = delivery.receipt
            if (code := failed.get(delivery)) is None:
                receipt.renewed_at = now
            elif self._held.get(receipt.message_id) is delivery:
                log.warning("SQS did not renew the message %s (%s)", receipt.message_id, code)
                if code in _NOT_OURS or time.monotonic() > receipt.renewed_at + _GIVE_UP_AFTER * self._lease:
                    receipt.is_lost = True
                    self._held.pop(receipt.message_id, None)
        return self._lease / (20 if failed else 4)

    def close(self) -> None:
        super().close()
        self._renewals.close()

    def _receive(self, queue: str, most: int, wait_seconds: int = 0) -> list[Delivery]:
        asked_at = time.monotonic()
        reply = self._call(
            self._transport.sessions,
            queue,
            "receive_message",
            MaxNumberOfMessages=min(most, _BATCH),
            VisibilityTimeout=math.ceil(self._lease),
            WaitTimeSeconds=wait_seconds,
            AttributeNames=["ApproximateReceiveCount", "ApproximateFirstReceiveTimestamp"],
        )
        found: dict[str, Delivery] = {}
        for message in reply.get("Messages", ()):
            receipt = _Receipt(message["MessageId"], message["ReceiptHandle"], asked_at)
            if ours := self._held.get(receipt.message_id):  # a renewal came late, or SQS delivered it twice
                ours.receipt = receipt
                continue
            delivery, attributes = _delivery(queue, message, receipt), message["Attributes"]
            if self._count_noted_starts(delivery, attributes) or not self._swap_for_counted_copy(delivery):
                found[receipt.message_id] = delivery
        # None is held until all are through, so an outage here leaves none renewed and never run.
        self._held |= found
        return list(found.values())

    def _count_noted_starts(self, delivery: Delivery, attributes: dict[str, str]) -> bool:
        """Counts starts in place of receipts, which may only be prefetches. Says whether it could."""
        if (
            not self._starts
            or attributes["ApproximateReceiveCount"] == "1"
            or delivery.queue.endswith(DEAD_SUFFIX)
        ):
            return False
        try:
            starts = self._starts.read_note(_STARTED + delivery.receipt.message_id)
        except DecodeError:
            return False
        age = time.time() - int(attributes["ApproximateFirstReceiveTimestamp"]) / 1_000
        if starts is None and age > (self._starts.expires or math.inf) / 2:  # a note may have expired
            return False
        delivery.losses, delivery.is_suspect = starts or _recorded_losses(delivery.envelope), True
        return True

    def _swap_for_counted_copy(self, delivery: Delivery) -> bool:
        """Celery's workers receive messages that they never start, so all such receipts count as one loss.

        The copy carries that loss, and each receipt of it counts. In a FIFO queue it would be out of order.
        """
        is_exempt = delivery.queue.endswith((DEAD_SUFFIX, ".fifo"))
        if not delivery.losses or is_exempt or _recorded_losses(delivery.envelope):
            return False
        delivery.losses = 1
        if not self._send_copy(Requeue(delivery)):
            return False
        self.acknowledge([delivery])
        return True

    def _send_copy(self, returned: Requeue) -> bool:
        try:
            return not self._transport.publish([_delayed(returned)])
        except ValueError:  # it is no message, and is yet to be set aside as such
            return False

    def _finish(self, method: str, deliveries: Sequence[Delivery], **fields: Any) -> None:
        """Raises if SQS may yet do it, so that the caller tries again."""
        sessions = self._transport.sessions
        for delivery, code in self._call_for_each(sessions, method, deliveries, **fields).items():
            if not code.startswith(_REFUSALS):
                raise unavailable(self._transport.location, ConnectionError(f"{method} failed with {code}"))
            log.warning("SQS may deliver the message %s again (%s)", delivery.receipt.message_id, code)
        for delivery in deliveries:
            if self._held.get(delivery.receipt.message_id) is delivery:
                self._held.pop(delivery.receipt.message_id, None)

    def _call_for_each(
        self,
        sessions: SessionManager[KombuSession],
        method: str,
        deliveries: Sequence[Delivery],
        **fields: Any,
    ) -> dict[Delivery, str]:
        """Calls `method` in batches, and retries failed entries alone. Returns the remaining error codes."""
        by_queue: defaultdict[str, list[Delivery]] = defaultdict(list)
        for delivery in deliveries:
            by_queue[delivery.queue].append(delivery)
        failed = {}
        for queue, own in by_queue.items():
            for start in range(0, len(own), _BATCH):
                entries = [
                    {"Id": str(number), "ReceiptHandle": delivery.receipt.handle, **fields}
                    for number, delivery in enumerate(own[start : start + _BATCH], start)
                ]
                for entry in self._call(sessions, queue, f"{method}_batch", Entries=entries).get(
                    "Failed", ()
                ):
                    delivery = own[int(entry["Id"])]
                    reply = self._call(
                        sessions,
                        queue,
                        method,
                        may_fail=True,
                        ReceiptHandle=delivery.receipt.handle,
                        **fields,
                    )
                    if isinstance(reply, ClientError):
                        failed[delivery] = _code(reply)
        return failed

    def _call(
        self,
        sessions: SessionManager[KombuSession],
        queue: str,
        method: str,
        may_fail: bool = False,
        **parameters: Any,
    ) -> Any:
        def call(session: KombuSession) -> Any:
            channel = session.channel
            client = channel.sqs(queue=channel.canonical_queue_name(queue))
            try:
                return getattr(client, method)(QueueUrl=channel._new_queue(queue), **parameters)
            except ClientError as error:
                if may_fail:
                    return error
                raise

        return sessions.attempt(call)


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code")).removeprefix("AWS.SimpleQueueService.")


def _delivery(queue: str, received: dict[str, Any], receipt: _Receipt) -> Delivery:
    envelope = received["Body"].encode()
    with suppress(ValueError):  # kombu's `sqs_base64_encoding` may be off
        envelope = a2b_base64(envelope, strict_mode=True)
    losses = int(received["Attributes"]["ApproximateReceiveCount"]) - 1
    return Delivery(queue, envelope, receipt, losses + _recorded_losses(envelope))


def _recorded_losses(envelope: bytes) -> int:
    """The losses that a copy carries."""
    try:
        return losses_in(Message.from_envelope(envelope).headers)
    except ChervilError:
        return 0


def _delayed(returned: Requeue) -> OutgoingMessage:
    outgoing = copy_of(returned.delivery, Route.to(returned.delivery.queue))
    envelope = json.loads(outgoing.envelope)
    properties = envelope["properties"]
    properties.pop("DelaySeconds", None)
    if returned.delay > 0:
        properties["DelaySeconds"] = min(math.ceil(returned.delay), _LONGEST_DELAY)
    return OutgoingMessage(outgoing.route, json.dumps(envelope, escape=False))
