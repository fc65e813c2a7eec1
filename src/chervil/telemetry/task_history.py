"""Each task's recent counts and times, as the store's shared map holds them.

A time bucket is a space of the map, with an entry for each queue and task. Times are counted in bins of equal
ratio, so the entries of any buckets and workers add up, and still give a percentile to within 7%.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from chervil.store.protocol import Store

Bins = dict[int, float]  # how many times fell in each bin; a sampled time counts for several

# The width of a bucket, and how far back those buckets reach. No span needs more than 25 of them.
SPANS = {60: 900, 300: 3_600, 3_600: 86_400}
_BINS_PER_E = 8
_SHORTEST_SECONDS = 1e-6


class TaskStats(Struct, array_like=True):
    """What happened to one task in some span of time. This is a stored format."""

    completed: int = 0
    failed: int = 0
    retried: int = 0
    waits: Bins = {}
    runs: Bins = {}

    def __iadd__(self, other: TaskStats) -> TaskStats:
        self.completed += other.completed
        self.failed += other.failed
        self.retried += other.retried
        for own, more in ((self.waits, other.waits), (self.runs, other.runs)):
            for index, count in more.items():
                own[index] = own.get(index, 0.0) + count
        return self


def binned(samples: Iterable[tuple[float, float]]) -> Bins:
    """Each sample is a time, and the number of jobs that it stands for."""
    bins: Bins = defaultdict(float)
    for seconds, weight in samples:
        bins[round(math.log(max(seconds, _SHORTEST_SECONDS)) * _BINS_PER_E)] += weight
    return bins


def percentile(bins: Bins, fraction: float) -> float | None:
    left = sum(bins.values()) * fraction
    for index in sorted(bins):
        if (left := left - bins[index]) <= 1e-9:
            return math.exp(index / _BINS_PER_E)
    return None


def places(at: float, queue: str, task: str) -> Iterator[tuple[str, str, int]]:
    """The space, key and lifetime of each entry to which a count made at this time is added."""
    key = msgspec.json.encode([queue, task]).decode()
    return ((_space(width, at), key, span + width) for width, span in SPANS.items())


def read_tasks(store: Store, seconds: float) -> Iterator[tuple[float, list[tuple[str, str, TaskStats]]]]:
    """Yields each bucket, newest first: how long ago it began, and its entries, each with queue and task."""
    width = next((width for width, span in SPANS.items() if seconds <= span), max(SPANS))
    now, decode = store.now(), msgspec.msgpack.Decoder(TaskStats).decode
    names = msgspec.json.Decoder(tuple[str, str]).decode
    for at in reversed(bucket_starts(now, min(seconds, SPANS[width]), width)):
        yield (
            now - at,
            [(*names(key), decode(each)) for key, each in store.entries(_space(width, at)).items()],
        )


def bucket_starts(now: float, seconds: float, width: int) -> range:
    """The start of each bucket that covers a part of the last `seconds`, oldest first."""
    return range(int((now - seconds) // width) * width, int(now) + 1, width)


def _space(width: int, at: float) -> str:
    return f"task-history:{width}:{int(at // width)}"
