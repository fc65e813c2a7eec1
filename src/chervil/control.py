"""Steers jobs and workers from outside: `app.control`."""

from __future__ import annotations

from collections.abc import Iterable
from signal import SIGKILL, SIGTERM
from typing import TYPE_CHECKING, Any

from chervil import units
from chervil.client.roster import live_workers
from chervil.exceptions import InvalidOption
from chervil.store.changes import Cancel

if TYPE_CHECKING:
    from chervil.app import Chervil

_FATAL_SIGNALS = (None, SIGTERM, SIGKILL, "SIGTERM", "SIGKILL", "TERM", "KILL")


class Control:
    def __init__(self, app: Chervil) -> None:
        self.app = app

    def revoke(
        self, task_id: str | Iterable[str], terminate: bool = False, signal: str | int | None = None
    ) -> list[str]:
        """Cancels jobs in the store, so it holds with no worker up, and returns the ids that it reached.

        A job that is running goes on, but is not retried. With `terminate` it is stopped, and its
        subprocesses with it.
        """
        if signal not in _FATAL_SIGNALS:
            raise InvalidOption(f"terminate always stops the job, and cannot send signal={signal!r}.")
        ids = task_id if isinstance(task_id, Iterable) and not isinstance(task_id, str) else [task_id]
        return self.app.client.change([units.name("task_id", each) for each in ids], Cancel(None, terminate))

    def ping(self) -> list[dict[str, Any]]:
        """The workers that have been heard from within the last lease."""
        return [{worker.name: {"ok": "pong"}} for worker in live_workers(self.app.client.store)]
