"""Turns a store's unstarted jobs into messages, on the way back to Celery."""

from __future__ import annotations

from chervil.broker.broker import Broker
from chervil.broker.compose import plan_message
from chervil.broker.transports import OutgoingMessage
from chervil.client.backend import Backend
from chervil.client.failures import fates_in
from chervil.client.options import JobOptions, payload_context
from chervil.client.worker_registry import live_workers
from chervil.exceptions import InvalidOption
from chervil.store.calls import pages
from chervil.store.records import Delete, JobRecord, Links, Query, State
from chervil.utils import units

_UNSTARTED = (State.WAITING, State.DELAYED)


def hand_back(client: Backend, broker: Broker, queue: str | None = None) -> tuple[int, list[JobRecord]]:
    """Returns how many waiting and delayed jobs became messages, and the jobs that cannot."""
    if workers := live_workers(client.store):
        raise InvalidOption(
            f"{workers[0].name} is serving the store, and could run a job as it moves. Stop it."
        )
    moved = 0
    left: list[JobRecord] = []
    for each in [queue] if queue else client.store.count():
        left += client.scan(Query(queue=each, state=State.BLOCKED))
        for state in reversed(_UNSTARTED):  # a delayed job may come due meanwhile
            for page in pages(list(client.scan(Query(queue=each, state=state)))):
                messages = {record.id: _as_message(client, broker, record) for record in page}
                left += [record for record in page if messages[record.id] is None]
                moved += _move(client, broker, {key: message for key, message in messages.items() if message})
    return moved, left


def _move(client: Backend, broker: Broker, messages: dict[str, OutgoingMessage]) -> int:
    sent = list(messages)
    try:
        broker.send(list(messages.values()))
    except BaseException as error:  # the jobs that did go must not also stay
        sent = [sent[index] for index in fates.stored] if (fates := fates_in(error)) else []
        raise
    finally:
        deleted = client.change(sent, Delete(_UNSTARTED))
    return len(deleted)


def _as_message(client: Backend, broker: Broker, record: JobRecord) -> OutgoingMessage | None:
    """None for a job that depends on its record: a workflow's step, a queue's job, or one with a key."""
    links = record.links or Links()
    try:
        own = JobOptions.decode(record.options)
        if own.max_attempts or links != Links(tags=links.tags):
            return None
        context = payload_context(record.name, record.id, record.options, record.links)
        args, kwargs = client.codec.open(record.payload or b"", context)
        carried = ("priority", "time_limit", "soft_time_limit", "ignore_result", "headers", "shadow")
        options = {option: getattr(own, option) for option in (*carried, "root_id", "parent_id")}
        options |= {"queue": record.queue, "retries": record.retries}
        options |= {
            "eta": units.moment(record.due_at),
            "expires": units.moment(own.expires_at(record.created_at)),
        }
        given = {option: value for option, value in options.items() if value is not None}
        return plan_message(broker, record.name, given).build(client.codec, record.id, args, kwargs).message
    except (ValueError, TypeError):
        return None
