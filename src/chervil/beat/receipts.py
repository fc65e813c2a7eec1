"""Remembers which tick of a Celery-style entry was sent last, in the commit that stores the tick's job."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, cast

from chervil.exceptions import DuplicateJob
from chervil.store.protocol import Store
from chervil.store.records import NewJob, Swap

if TYPE_CHECKING:
    from chervil.client.client import Client

_RECEIPTS = "beat-receipts"
_KEEP_SECONDS = 30 * 86_400.0  # so that those of deleted entries go


class Receipt:
    """A tick's id is its app, its entry and the last recorded run. A crash before the record changes none.

    `sent_at` is set if this tick has been sent already. A broker keeps no receipts.
    """

    def __init__(self, client: Client, name: str, last_run_at: datetime) -> None:
        self._client = client
        self._name = name
        self._tick = repr(last_run_at.timestamp())
        self._stored = None if client.sends_messages else client.store.entries(_RECEIPTS, [name]).get(name)
        tick, _, sent_at = (self._stored or b"").decode().partition(" ")
        self.sent_at = datetime.fromisoformat(sent_at) if tick == self._tick else None

    @contextmanager
    def stored_with_jobs(self) -> Iterator[None]:
        """Joins the block's first enqueue at the store, since schedulers and tasks override the rest."""
        client, store = self._client, self._client.store
        if not client.sends_messages:
            value = f"{self._tick} {datetime.now(UTC).isoformat()}".encode()
            swap = Swap(_RECEIPTS, self._name, value, True, self._stored, _KEEP_SECONDS)
            client.store = cast(Store, _StoreWithSwap(store, swap))
        try:
            yield
        finally:
            client.store = store


class _StoreWithSwap:
    def __init__(self, store: Store, swap: Swap) -> None:
        self._store = store
        self._swaps = [swap]

    def add(
        self, jobs: Sequence[NewJob], swaps: Sequence[Swap] = (), *rest: Any, **named: Any
    ) -> dict[int, str] | None:
        if not (jobs and self._swaps):
            return self._store.add(jobs, swaps, *rest, **named)
        refused = self._store.add(jobs, [*swaps, *self._swaps], *rest, **named)
        if refused is None:
            raise DuplicateJob("This tick has just been sent, perhaps by another scheduler.")
        self._swaps = []
        return refused

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)
