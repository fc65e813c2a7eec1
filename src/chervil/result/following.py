"""The `on_message` and `on_interval` of `get`, which look at jobs while they run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from chervil import states
from chervil.exceptions import TimeoutError

if TYPE_CHECKING:
    from chervil.result.single import AsyncResult

OnMessage = Callable[[dict[str, Any]], object]

_INTERVAL_SECONDS = 0.5


def follow(
    results: Sequence[AsyncResult[Any]],
    timeout: float | None,
    interval: float | None,
    until_failure: bool,
    on_message: OnMessage | None,
    on_interval: Callable[[], object] | None,
) -> None:
    """Returns when all have ended. A state that lasts less than `interval` may be missed, but no ending."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    told: dict[str, tuple[str, str]] = {}
    live = [result for result in results if not result.ignored]
    while True:
        for result in live:
            status = result._status()
            news = status.state, repr(status.value)
            if on_message and status.state != states.PENDING and told.get(result.id) != news:
                told[result.id] = news
                about: dict[str, Any] = {"task_id": result.id, "traceback": status.traceback, "children": []}
                on_message({"status": status.state, "result": status.value, **about})
            if until_failure and status.state in states.PROPAGATE_STATES:
                status.throw_if_failed()
        if not (live := [result for result in live if result._final is None]):
            return
        if (left := deadline - time.monotonic()) <= 0:
            raise live[0]._watch(timeout).timed_out()
        with suppress(TimeoutError):
            live[0].get(min(interval or _INTERVAL_SECONDS, left), False, disable_sync_subtasks=False)
        if on_interval:
            on_interval()
