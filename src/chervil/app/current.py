"""Code that cannot import its app reaches it through `current_app` and `shared_task`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from chervil.app.request import running_request

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task

Definition = tuple[Callable[..., Any], dict[str, Any]]

shared_definitions: list[Definition] = []
default_app_class: type[Chervil] | None = None  # set by the module that defines it
_app: Chervil | None = None


class Proxy:
    """Forwards every use to whatever `resolve` returns at that moment."""

    __slots__ = ("__weakref__", "_resolve")

    def __init__(self, resolve: Callable[[], Any]) -> None:
        object.__setattr__(self, "_resolve", resolve)

    def _get_current_object(self) -> Any:
        return self._resolve()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._resolve())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._resolve(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._resolve(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._resolve(), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._resolve()(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self._resolve())

    def __eq__(self, other: object) -> bool:
        return bool(self._resolve() == other)

    def __hash__(self) -> int:
        return hash(self._resolve())

    def __repr__(self) -> str:
        return repr(self._resolve())


def set_current_app(app: Chervil) -> None:
    global _app
    _app = app


def get_current_app() -> Chervil:
    """The app that was made or set last. If there is none, a default one is made."""
    if _app is not None:
        return _app
    assert default_app_class is not None
    return default_app_class("default")


def _get_current_task() -> Task | None:
    request = running_request()
    return get_current_app().tasks.get(request.task) if request else None


def _share(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Like `app.task`, for code that cannot import its app. The task belongs to whichever app is current."""
    if function is None:
        return lambda function: _share(function, **options)
    index = len(shared_definitions)
    shared_definitions.append((function, options))
    return Proxy(lambda: get_current_app().shared_task_at(index))


current_app = cast("Chervil", Proxy(get_current_app))
"""A proxy for the app that was made last, or chosen with `app.set_current()`."""
current_task = cast("Task", Proxy(_get_current_task))
"""A proxy for the task whose job is running. It is false outside a job."""
if TYPE_CHECKING:
    shared_task = current_app.task
    """Like `app.task`, for code that cannot import its app. The task belongs to whichever app is current."""
else:
    shared_task = _share
