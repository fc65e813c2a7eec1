"""The base of every task in a Django project."""

from __future__ import annotations

from typing import Any

from chervil.app.task import Task


class DjangoTask(Task):
    """A task that can also be sent when the open transaction commits."""

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """Calls `delay` when the open transaction commits, or now if there is none."""
        _on_commit(lambda: self.delay(*args, **kwargs))

    def apply_async_on_commit(self, /, *args: Any, **options: Any) -> None:
        """Like `delay_on_commit`, with the arguments of `apply_async`."""
        _on_commit(lambda: self.apply_async(*args, **options))


def _on_commit(send: Any) -> None:
    from django.db import transaction  # not at the top: settings modules import the app

    transaction.on_commit(send)
