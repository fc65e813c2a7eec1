"""Deletes the jobs that have not started, from a store and from a broker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from chervil.client.actions import delete_all, predates
from chervil.settings.routes import declared_queues
from chervil.store.records import UNSTARTED

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.client.client import Client


def configured_queues(app: Chervil) -> list[str]:
    return list(dict.fromkeys(declared_queues(app.conf)))


def count(client: Client, queue: str) -> int:
    stored = {} if client.sends_messages else client.store.count(queue).get(queue, {})
    messages = client.broker.transport.size(queue) if client.broker else 0
    return messages + sum(stored.get(state, 0) for state in UNSTARTED)


def purge(client: Client, queues: Iterable[str], as_of: float | None = None) -> int:
    """Leaves a store's jobs that were added after `as_of`, which is by default now."""
    queues = list(queues)
    deleted = sum(client.broker.transport.purge(queue) for queue in queues) if client.broker else 0
    if client.sends_messages:
        return deleted
    began = client.store.now() if as_of is None else as_of
    return deleted + delete_all(client, queues, UNSTARTED, lambda job: predates(job, began))
