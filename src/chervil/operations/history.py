"""What the queues have done lately, for charts. Workers write it to the store, so it outlives them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from chervil.telemetry.meter import read_history
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil


class Bucket(Struct, frozen=True):
    at: float  # its start, in Unix seconds
    completed: int
    failed: int
    retried: int
    wait_seconds: float  # a mean, as is the next; 0 if there was no job
    run_seconds: float
    seconds: float = 10.0  # its width


def history(app: Chervil, seconds: float, queue: str | None = None) -> list[Bucket]:
    """Every bucket of the last `seconds`, empty ones too, oldest first. The last is still filling.

    Buckets are 10 seconds wide for up to an hour, 5 minutes for up to a day, and an hour for up to 14 days.
    """
    span = max(units.seconds("The span of a history", seconds), 0.0)
    name = None if queue is None else units.name("queue", queue)
    width, buckets = read_history(app.client.store, span, name)
    return [
        Bucket(
            at=at,
            completed=stats.completed,
            failed=stats.failed,
            retried=stats.retried,
            wait_seconds=stats.wait_seconds / (stats.waits or 1),
            run_seconds=stats.run_seconds / (stats.runs or 1),
            seconds=width,
        )
        for at, stats in buckets.items()
    ]
