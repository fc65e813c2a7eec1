"""The tasks that every worker has: `map`, `starmap`, and the steps that the compiler adds to a workflow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from chervil.app.signalling import FORWARD, WAIT_FOR, forward, signal_name, wait_tag
from chervil.app.waiting import timeout_seconds
from chervil.canvas.compiler import COLLECT, JOIN, PAGE
from chervil.canvas.primitives import signature, xmap, xstarmap
from chervil.canvas.signatures import Signature
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task


def find_task(app: Chervil, name: str) -> Task:
    return app.tasks.make_builtin(name, BUILT_IN[name]) if name in BUILT_IN else app.tasks[name]


def wait_for(name: str, timeout: units.Duration | None = None, *, with_signal: bool = False) -> Signature:
    """A step of a workflow that waits for a signal, and then passes on the result of the step before it.

        result = (split.s(doc) | wait_for("approval", timeout=3600) | publish.s()).delay()
        result.signal("approval")

    With no step before it, it passes on the signal's value, and `with_signal` makes that a list of both.
    After `timeout` it fails with `WaitTimeout`.
    """
    terms = {"name": signal_name(name), "timeout": timeout_seconds(timeout), "with_signal": with_signal}
    return Signature(WAIT_FOR, (), terms, tags=[wait_tag(name)])


def _wait_for(self: Task, *given: Any, name: str, timeout: float | None, with_signal: bool) -> Any:
    value = self.wait_for(name, timeout)
    return [*given, value] if with_signal else given[0] if given else value


def _forward(self: Task, ids: list[str]) -> None:
    forward(self.app, ids)


def _collect(self: Task, value: Any) -> Any:
    return value


def _wait(self: Task) -> None:
    """Does nothing: the step exists only to wait for its parents."""


def _map(self: Task, task: Any, it: list[Any]) -> Any:
    return _starmap(self, task, [(item,) for item in it])


def _starmap(self: Task, task: Any, it: list[Any]) -> Any:
    each = signature(task, app=self.app)
    called = self.app.tasks[each.task]
    types = called._types

    def call(item: Any) -> Any:
        whole = each._called(item, None, {})
        args, kwargs = types.load(whole.args, whole.keywords) if types else (whole.args, whole.keywords)
        return called(*args, **kwargs)

    def plain(value: Any) -> Any:
        return types.dump_result(value) if types else value

    async def await_each() -> list[Any]:
        return [plain(await call(item)) for item in it]

    return await_each() if called.is_async else [plain(call(item)) for item in it]


BUILT_IN: dict[str, Callable[..., Any]] = {
    COLLECT: _collect,
    WAIT_FOR: _wait_for,
    FORWARD: _forward,
    JOIN: _wait,
    PAGE: _wait,
    xmap.builtin: _map,
    xstarmap.builtin: _starmap,
}
