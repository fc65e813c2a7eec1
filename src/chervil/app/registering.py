"""The app's methods for defining its tasks, and for importing the modules that do."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, cast

from chervil import current, signals
from chervil.app.loading import import_related
from chervil.app.registry import MAIN_MODULES, TaskDecorator, TaskRegistry, import_name, make_task
from chervil.settings import Settings
from chervil.task import Task as BaseTask

if TYPE_CHECKING:
    from chervil.app import Chervil

Packages = Iterable[str] | Callable[[], Iterable[str]]


class Registering:
    """A mixin of `Chervil`."""

    defaults: ClassVar[Mapping[str, Any]]
    conf: Settings
    main: str | None
    strict_typing: bool
    task_cls: type[BaseTask] | str = BaseTask

    def __init__(self) -> None:
        self.task = cast(TaskDecorator, self._task)
        self._tasks = TaskRegistry(cast("Chervil", self))
        self._lock = threading.RLock()
        self._shared: list[BaseTask] = []
        self._discoveries: list[tuple[Packages, str | None]] = []
        self.default_packages: Packages = ()  # where `autodiscover_tasks()` looks

    @cached_property
    def Task(self) -> type[BaseTask]:
        """The base of this app's tasks. A `task_cls` given by name is imported only now."""
        base = resolve_name(self.task_cls) if isinstance(self.task_cls, str) else self.task_cls
        return type(base.__name__, (base,), {"app": self} | ({} if self.strict_typing else {"typing": False}))

    def _task(self, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        if function is None:
            return lambda function: self._task(function, **options)
        return self.register_task(make_task(cast("Chervil", self), function, options))

    def register_task(self, task: BaseTask | type[BaseTask]) -> BaseTask:
        task = task() if isinstance(task, type) else task
        task.name = task.name or self.gen_task_name(type(task).__name__, type(task).__module__)
        self._tasks[task.name] = task
        return task

    def gen_task_name(self, name: str, module: str) -> str:
        if module in MAIN_MODULES and self.defaults["name_main_after_app"]:
            return f"{self.main or '__main__'}.{name}"
        return f"{import_name(module)}.{name}"

    @property
    def tasks(self) -> TaskRegistry:
        if len(self._shared) < len(current.shared_definitions):
            self.shared_task_at(len(current.shared_definitions) - 1)
        return self._tasks

    def shared_task_at(self, index: int) -> BaseTask:
        if index >= len(self._shared):
            with self._lock:
                for function, options in current.shared_definitions[len(self._shared) : index + 1]:
                    self._shared.append(self._task(function, **options))
        return self._shared[index]

    def autodiscover_tasks(
        self, packages: Packages | None = (), related_name: str | None = "tasks", force: bool = False
    ) -> None:
        """Has workers import each package's `tasks` module; with `force`, imports them now."""
        self._discoveries.append((packages or self.default_packages, related_name))
        if force:
            for receiver, response in signals.import_modules.send(self):
                if isinstance(response, Exception):  # the project may be half imported, so try again later
                    signals.import_modules.connect(receiver)
            self._import_modules()

    def import_tasks(self) -> None:
        signals.import_modules.send_or_raise(self)
        self._import_modules()

    def _import_modules(self) -> None:
        for setting in (self.conf.imports, self.conf.include):
            for module in [setting] if isinstance(setting, str) else setting:
                import_module(module)
        for packages, related_name in self._discoveries:
            import_related(packages() if callable(packages) else packages, related_name)
