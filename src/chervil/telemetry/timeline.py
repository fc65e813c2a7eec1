"""The history of each queue, as time buckets in the store's shared map.

Workers add their counts into the same buckets, by compare-and-set, so a read costs the same however
many workers there are, and a write the same however many jobs there were.
"""

from __future__ import annotations

import random
import threading
import time
from collections import defaultdict
from typing import NamedTuple

import msgspec

from chervil.store.calls import pages
from chervil.store.protocol import Store
from chervil.store.records import Swap
from chervil.telemetry.meter import Meter, QueueStats

_SPACE = "history"
_WRITE_SECONDS = 2.0
_CLOCK_SECONDS = 60.0
_LAST_TRIES = 5
_NOTHING = QueueStats()


class Resolution(NamedTuple):
    width: int
    span: int  # how far back it reaches

    def key(self, at: float, queue: str | None) -> str:
        return f"{self.width}:{int(at // self.width)}" + ("" if queue is None else f":{queue}")


RESOLUTIONS = (Resolution(10, 3_600), Resolution(300, 86_400), Resolution(3_600, 14 * 86_400))


def read(store: Store, seconds: float, queue: str | None) -> tuple[int, dict[int, QueueStats]]:
    """Returns the finest bucket width that covers `seconds`, and the buckets by start, oldest first."""
    resolution = next((each for each in RESOLUTIONS if seconds <= each.span), RESOLUTIONS[-1])
    width, now = resolution.width, store.now()
    first = int((now - min(seconds, resolution.span)) // width) * width
    keys = {at: resolution.key(at, queue) for at in range(first, int(now) + 1, width)}
    stored = store.entries(_SPACE, list(keys.values()))
    return width, {at: _decode(stored.get(key)) for at, key in keys.items()}


class Recorder:
    """Adds a meter's counts to the history. Counts that cannot be written are kept for the next try."""

    def __init__(self, store: Store, meter: Meter) -> None:
        self._store = store
        self._meter = meter
        self._seen: dict[str, QueueStats] = {}
        self._unwritten: defaultdict[tuple[str, Resolution], QueueStats] = defaultdict(QueueStats)
        self._write_at = self._set_clock_at = 0.0
        self._lock = threading.Lock()

    def record(self) -> None:
        now = time.monotonic()
        if now >= self._set_clock_at:
            self._meter.clock_offset = self._store.now() - time.time()
            self._set_clock_at = now + _CLOCK_SECONDS
        with self._lock:
            self._gather()
            if self._unwritten and now >= self._write_at:
                # The jitter keeps workers that started together from colliding every time.
                self._write_at = now + _WRITE_SECONDS * random.uniform(0.5, 1.5)
                self._write()

    def finish(self) -> None:
        with self._lock:
            self._gather()
            for _ in range(_LAST_TRIES):
                self._write()

    def _gather(self) -> None:
        at, snapshot = time.time() + self._meter.clock_offset, self._meter.snapshot()
        for queue, stats in snapshot.items():
            if stats != (seen := self._seen.get(queue, _NOTHING)):
                for resolution in RESOLUTIONS:
                    for scope in (queue, None):
                        self._unwritten[resolution.key(at, scope), resolution] += stats - seen
        self._seen = snapshot

    def _write(self) -> None:
        for page in pages(list(self._unwritten)):
            stored = self._store.entries(_SPACE, [key for key, _ in page])
            swaps = [self._swap(key, resolution, stored.get(key)) for key, resolution in page]
            if self._store.add([], swaps) is not None:
                for each in page:
                    del self._unwritten[each]

    def _swap(self, key: str, resolution: Resolution, stored: bytes | None) -> Swap:
        value = msgspec.msgpack.encode(_decode(stored) + self._unwritten[key, resolution])
        return Swap(_SPACE, key, value, checked=True, expected=stored, ttl=resolution.span + resolution.width)


def _decode(stored: bytes | None) -> QueueStats:
    return msgspec.msgpack.decode(stored, type=QueueStats) if stored else _NOTHING
