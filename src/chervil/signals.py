"""Hooks into the life of tasks and workers, under Celery's names and with its arguments."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

log = logging.getLogger(__name__)

Receiver = TypeVar("Receiver", bound=Callable[..., Any])


class _Connection(NamedTuple):
    key: Hashable
    sender: object
    receiver: Callable[..., Any]


class Signal:
    """Receivers are held strongly, whatever `weak` says, so that none goes missing without a word."""

    def __init__(self, name: str | None = None, providing_args: object = None) -> None:
        self.name = name
        # Hot paths test this before they build a signal's arguments.
        self.receivers: list[_Connection] = []

    @overload
    def connect(
        self, receiver: Receiver, sender: object = None, weak: bool = True, dispatch_uid: Hashable = None
    ) -> Receiver: ...

    @overload
    def connect(
        self, *, sender: object = None, weak: bool = True, dispatch_uid: Hashable = None
    ) -> Callable[[Receiver], Receiver]: ...

    def connect(
        self, receiver: Any = None, sender: object = None, weak: bool = True, dispatch_uid: Hashable = None
    ) -> Any:
        if receiver is None:
            return partial(self.connect, sender=sender, dispatch_uid=dispatch_uid)
        key = dispatch_uid or receiver
        if not any((key, sender) == connection[:2] for connection in self.receivers):
            self.receivers = [*self.receivers, _Connection(key, sender, receiver)]
        return receiver

    def disconnect(
        self, receiver: Any = None, sender: object = None, weak: object = None, dispatch_uid: Hashable = None
    ) -> bool:
        before = self.receivers
        self.receivers = [each for each in before if each[:2] != (dispatch_uid or receiver, sender)]
        return len(self.receivers) < len(before)

    def send(self, sender: object, **named: Any) -> list[tuple[Callable[..., Any], Any]]:
        """Calls each receiver. One that raises is logged, and its exception is its response."""
        responses = []
        for _, wanted, receiver in self.receivers:
            if wanted is None or wanted == sender:
                try:
                    response = receiver(signal=self, sender=sender, **named)
                except Exception as error:
                    log.exception("A receiver of %s raised %r", self.name, error)
                    response = error
                responses.append((receiver, response))
        return responses

    def __repr__(self) -> str:
        return f"<Signal {self.name}>"


task_prerun = Signal("task_prerun")
task_postrun = Signal("task_postrun")
task_success = Signal("task_success")
task_failure = Signal("task_failure")
task_retry = Signal("task_retry")

beat_init = Signal("beat_init")

worker_init = Signal("worker_init")
worker_ready = Signal("worker_ready")
worker_shutdown = Signal("worker_shutdown")
# These two run in each child. A receiver may be `async def`: it runs on the loop that the child's tasks use.
worker_process_init = Signal("worker_process_init")
worker_process_shutdown = Signal("worker_process_shutdown")
