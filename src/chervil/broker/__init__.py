"""Celery's brokers and result backends.

`client` is the backend of an app that names a broker. A call becomes a message in `compose`, and leaves
through one of the `transports`. A worker's `source` fetches it. The child that runs it lists its
`follow_ups`: results for one of the `results` backends, and more messages. The source applies those, and
only then acknowledges.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chervil.broker.broker import Broker
    from chervil.client.backend import Backend


def broker_of(backend: Backend) -> Broker | None:
    """For setting up a worker, and for the commands that are about a broker."""
    return getattr(backend, "broker", None)
