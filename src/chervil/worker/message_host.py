"""What a broker's adapter needs of the app above it, and the tasks that Celery's own messages call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from chervil.app.execution import TaskExecutor
from chervil.app.outcomes import Outcomes
from chervil.app.registry import make_task
from chervil.app.request import Request
from chervil.app.retry import next_attempt
from chervil.app.task import Task
from chervil.broker import broker_of
from chervil.broker.adapter import Host, MessageAdapter
from chervil.broker.broker import Broker
from chervil.broker.canvas import ACCUMULATE
from chervil.broker.compose import CHORD_UNLOCK
from chervil.broker.follow_ups import all_ready, read_tree
from chervil.canvas import messages
from chervil.canvas.inputs import takes_details
from chervil.canvas.primitives import signature
from chervil.exceptions import StoreUnavailable

if TYPE_CHECKING:
    from chervil.app import Chervil

_CLEANUP = "celery.backend_cleanup"


def message_adapter(
    app: Chervil, hostname: str, executor: Callable[[str], TaskExecutor], outcomes: Outcomes
) -> MessageAdapter:
    broker = broker_of(app.client)
    assert broker is not None
    built_in = {task.name: TaskExecutor(task) for task in _celery_tasks(app, broker)}
    host = Host(
        hostname=hostname,
        outcomes=outcomes,
        executor=lambda name: built_in.get(name) or executor(name),
        new_request=Request,
        next_attempt=partial(next_attempt, app.conf),
        complete=messages.completer(app),
        wire_form=messages.wire_form,
        add_to_chord=partial(messages.add_to_chord, app),
        call_errback=partial(_call_errback, app),
    )
    return MessageAdapter(broker, host)


def _call_errback(
    app: Chervil, errback: dict[str, Any], failed: Request, error: BaseException, traceback: str | None
) -> bool:
    sig = signature(errback, app=app)
    task = app.tasks.get(sig.task)
    if (
        task is None
        or sig.immutable
        or not takes_details(task, Request(sig.task, None, sig.args, sig.kwargs))
    ):
        return False
    returned = sig(failed, error, traceback)
    if inspect.iscoroutine(returned):
        import asyncio

        asyncio.run(returned)
    return True


def _celery_tasks(app: Chervil, broker: Broker) -> list[Task]:
    def accumulate(self: Task, *args: Any, index: int | None = None) -> Any:
        return args if index is None else args[index]

    def chord_unlock(
        self: Task,
        group_id: str,
        callback: dict[str, Any],
        interval: float | None = None,
        max_retries: int | None = None,
        result: Any = (),
        **_: Any,
    ) -> None:
        members = read_tree(broker.backend_for("A chord"), result)
        if not all_ready(members):
            raise self.retry(
                countdown=interval or app.conf.result_chord_retry_interval, max_retries=max_retries
            )
        cast(MessageAdapter, self.request.adapter).finish_chord(self.request, callback, members)

    def backend_cleanup(self: Task) -> None:
        broker.backend_for("Cleaning up").remove_expired()

    common = {
        "base": Task,
        "bind": True,
        "soft_time_limit": None,
        "track_started": False,
        "max_retries": None,
    }
    patient = {"ignore_result": True, "autoretry_for": (StoreUnavailable,), "retry_backoff": True}
    return [
        make_task(app, accumulate, common | {"name": ACCUMULATE, "ignore_result": False}),
        make_task(app, chord_unlock, common | patient | {"name": CHORD_UNLOCK}),
        make_task(app, backend_cleanup, common | {"name": _CLEANUP, "ignore_result": True}),
    ]
