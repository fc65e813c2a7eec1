"""The tasks that every worker has. They stay out of the registry, so no task-wide setting reaches them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from chervil.app.registry import make_task
from chervil.app.task import Task
from chervil.canvas.compiler import COLLECT, JOIN, PAGE
from chervil.canvas.primitives import signature, xmap, xstarmap

if TYPE_CHECKING:
    from chervil.app import Chervil


def find_task(app: Chervil, name: str) -> Task:
    if name not in BUILT_IN:
        return app.tasks[name]
    options = {"name": name, "base": Task, "bind": True, "soft_time_limit": None, "track_started": False}
    return make_task(app, BUILT_IN[name], options | {"ignore_result": False})


def _collect(self: Task, value: Any) -> Any:
    return value


def _wait(self: Task) -> None:
    """Its edges have done the work."""


def _map(self: Task, task: Any, it: list[Any]) -> Any:
    return _starmap(self, task, [(item,) for item in it])


def _starmap(self: Task, task: Any, it: list[Any]) -> Any:
    each = signature(task, app=self.app)

    async def await_each() -> list[Any]:
        return [await each(*item) for item in it]

    return await_each() if self.app.tasks[each.task].is_async else [each(*item) for item in it]


BUILT_IN: dict[str, Callable[..., Any]] = {
    COLLECT: _collect,
    JOIN: _wait,
    PAGE: _wait,
    xmap.builtin: _map,
    xstarmap.builtin: _starmap,
}
