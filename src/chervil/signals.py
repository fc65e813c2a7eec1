"""Hooks into the life of tasks and workers, under Celery's names and with its arguments."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from functools import partial
from types import CoroutineType
from typing import Any, NamedTuple, TypeVar, overload

from chervil.coroutines import wait_for
from chervil.exceptions import ImproperlyConfigured

log = logging.getLogger(__name__)

Receiver = TypeVar("Receiver", bound=Callable[..., Any])


class _Connection(NamedTuple):
    key: Hashable
    sender: object
    receiver: Callable[..., Any]


class Signal:
    """An event that receivers connect to. They are held strongly, whatever `weak` says."""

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
        """Adds a receiver, for all senders or for one. Also works as a decorator."""
        if receiver is None:
            return partial(self.connect, sender=sender, dispatch_uid=dispatch_uid)
        key = dispatch_uid or receiver
        if not any((key, sender) == connection[:2] for connection in self.receivers):
            self.receivers = [*self.receivers, _Connection(key, sender, receiver)]
        return receiver

    def disconnect(
        self, receiver: Any = None, sender: object = None, weak: object = None, dispatch_uid: Hashable = None
    ) -> bool:
        """Removes a receiver, and returns whether it was connected."""
        before = self.receivers
        self.receivers = [each for each in before if each[:2] != (dispatch_uid or receiver, sender)]
        return len(self.receivers) < len(before)

    def send(self, sender: object, **named: Any) -> list[tuple[Callable[..., Any], Any]]:
        """Calls each receiver, and waits for one that is `async def`.

        One that raises is logged, and its exception is its response.
        """
        responses = []
        for _, wanted, receiver in self.receivers:
            if wanted is None or wanted == sender:
                try:
                    response = receiver(signal=self, sender=sender, **named)
                    if type(response) is CoroutineType:
                        response = wait_for(response)
                except Exception as error:
                    response = self._logged(error)
                responses.append((receiver, response))
        return responses

    send_robust = send

    async def asend(self, sender: object, **named: Any) -> None:
        """Like `send`, but awaits `async def` receivers on the caller's event loop."""
        for _, wanted, receiver in self.receivers:
            if wanted is None or wanted == sender:
                try:
                    if type(response := receiver(signal=self, sender=sender, **named)) is CoroutineType:
                        await response
                except Exception as error:
                    self._logged(error)

    def send_or_raise(self, sender: object, **named: Any) -> list[tuple[Callable[..., Any], Any]]:
        """Like `send`, but raises a receiver's error, so that a half-prepared process does not start."""
        return send_at_start(self, sender, **named)

    def has_listeners(self, sender: object = None) -> bool:
        return any(wanted is None or wanted == sender for _, wanted, _ in self.receivers)

    def _logged(self, error: Exception) -> Exception:
        log.exception("A receiver of %s raised %r", self.name, error)
        return error

    def __repr__(self) -> str:
        return f"<Signal {self.name}>"


class OneShotSignal(Signal):
    """Calls each receiver once, so it can be sent again for receivers that connected late."""

    def send(self, sender: object, **named: Any) -> list[tuple[Callable[..., Any], Any]]:
        waiting = Signal(self.name)
        waiting.receivers, self.receivers = self.receivers, []
        return waiting.send(sender, **named)


def send_at_start(signal: Any, sender: object, **named: Any) -> list[tuple[Callable[..., Any], Any]]:
    """`Signal.send_or_raise`, for a signal of ours or of Celery's."""
    responses = list(signal.send(sender, **named))
    for _, response in responses:
        if isinstance(response, Exception):
            raise ImproperlyConfigured(
                f"Starting failed, since a receiver of {signal.name} raised {response!r}."
            ) from response
    return responses


before_task_publish = Signal("before_task_publish")
after_task_publish = Signal("after_task_publish")

task_received = Signal("task_received")
task_prerun = Signal("task_prerun")
task_postrun = Signal("task_postrun")
task_success = Signal("task_success")
task_failure = Signal("task_failure")
task_retry = Signal("task_retry")
task_revoked = Signal("task_revoked")
task_unknown = Signal("task_unknown")
task_rejected = Signal("task_rejected")
task_internal_error = Signal("task_internal_error")

setup_logging = Signal("setup_logging")
after_setup_logger = Signal("after_setup_logger")
after_setup_task_logger = Signal("after_setup_task_logger")

beat_init = Signal("beat_init")
beat_embedded_init = Signal("beat_embedded_init")

import_modules = OneShotSignal("import_modules")
celeryd_init = Signal("celeryd_init")
celeryd_after_setup = Signal("celeryd_after_setup")
worker_init = Signal("worker_init")
worker_before_create_process = Signal("worker_before_create_process")
# These four run in one process of their own, since the supervisor runs no user code.
worker_ready = Signal("worker_ready")
heartbeat_sent = Signal("heartbeat_sent")
worker_shutting_down = Signal("worker_shutting_down")
worker_shutdown = Signal("worker_shutdown")
# These two run in each child. A receiver may be `async def`: it runs on the loop that the child's tasks use.
worker_process_init = Signal("worker_process_init")
worker_process_shutdown = Signal("worker_process_shutdown")
