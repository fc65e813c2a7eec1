"""Holds a task's retry until its attempt has ended.

`Task.retry` publishes first, and the tracer stores `RETRY` afterwards. By then the next attempt could have
stored its ending, which `RETRY` would replace. On a store, the outcome itself carries the retry.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

from kombu import serialization
from kombu.connection import Connection

from chervil.contrib.celery.outages import Outage, earns_a_rerun

T = TypeVar("T")


class Unsent(Exception):
    """Its cause kept a retry or a replacement from being sent, and is the task's failure."""


class _Outbox:
    def __init__(self, task_id: str) -> None:
        self.task_id: str | None = task_id  # None once the attempt is over, since a thread may outlive it
        # Each has the context of its send, for add-ons that hook kombu, then a connection, body and options.
        self.messages: list[tuple[Context, Any, bytes | str, dict[str, Any]]] = []


_outbox: ContextVar[_Outbox | None] = ContextVar("celery_outbox", default=None)


def send_after(request: Any, call: Callable[..., T], *args: Any) -> T:
    """Makes the call, and only then sends what it sent under the request's id: a retry or a replacement.

    If that fails, this raises `Outage` for a rerun, or else `Unsent`.
    """
    _outbox.set(own := _Outbox(request.id))
    try:
        returned = call(*args)
    finally:
        own.task_id = None
    try:
        for context, connection, body, options in own.messages:
            context.run(_publish, request.task.app, connection, body, options)
    except Exception as error:
        if earns_a_rerun(request.id, error):
            raise Outage from error
        raise Unsent from error
    return returned


class _HoldingProducer:
    """Celery's signals around a send still come in the task's context, as does an error in encoding."""

    def __init__(self, producer: Any, into: _Outbox) -> None:
        self._producer = producer
        self._outbox = into

    def publish(self, body: Any, *args: Any, **options: Any) -> Any:
        if "correlation_id" not in options:  # the event `task-sent`
            return self._producer.publish(body, *args, **options)
        content_type, encoding, data = serialization.dumps(body, options.pop("serializer"))
        if encoding == "binary" and isinstance(data, str):  # kombu would look for a codec of that name
            data = data.encode()
        options |= {"content_type": content_type, "content_encoding": encoding}
        return self._outbox.messages.append((copy_context(), self._producer.connection, data, options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)


@cache
def guard(guest: Any) -> None:
    send = guest.amqp.send_task_message

    def send_task_message(producer: Any, name: str, message: Any, *args: Any, **options: Any) -> Any:
        own = _outbox.get()
        if own and own.task_id and message[1].get("correlation_id") == own.task_id:
            producer = _HoldingProducer(producer, own)
        return send(producer, name, message, *args, **options)

    guest.amqp.send_task_message = send_task_message


def _publish(guest: Any, connection: Any, body: bytes | str, options: dict[str, Any]) -> None:
    """The task's own producer has gone back to its pool, or has been closed."""
    with guest.producer_or_acquire() as producer, connection._reraise_as_library_errors():
        policy = options.get("retry_policy") or {}  # which kombu adds to a connection's options as it sends
        pooled, own = (
            (each.as_uri(), each.transport_options | policy) for each in (producer.connection, connection)
        )
        if pooled == own:
            producer.publish(body, **options)
            return
        # A connection from a pool cannot be cloned.
        with Connection(**dict(connection._info(resolve=False))) as other:
            guest.amqp.Producer(other, auto_declare=False).publish(body, **options)
