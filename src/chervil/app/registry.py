"""Turns functions into tasks, keeps them by name, and finds the modules that define them."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from chervil.app.task import AsyncTask, Task
from chervil.app.task_options import TaskOptions
from chervil.app.typed_calls import with_models
from chervil.client.options import RecordOptions
from chervil.exceptions import CeleryWarning, DuplicateTaskNameWarning, InvalidOption, NotRegistered
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil


P = ParamSpec("P")
R = TypeVar("R")

MAIN_MODULES = ("__main__", "__mp_main__")

_OPTIONS = sorted({*TaskOptions.__optional_keys__, "bind"})
# Names that would seem to work as options of a task, each with what does.
_MISPLACED = {
    **dict.fromkeys(RecordOptions.__optional_keys__, "Give it to apply_async()."),
    "timeout": "Use time_limit.",
    "ttl": "Use expires.",
    "max_attempts": "Use max_retries, with autoretry_for.",
    "backoff": "Use retry_backoff.",
    "delay": "Give countdown to apply_async().",
    "job_id": "Give task_id to apply_async().",
    "backend": "Use the app's result_backend.",
}


class TaskRegistry(dict[str, Task]):
    """An app's tasks, by name. Looking up an unknown name raises `NotRegistered`."""

    def __init__(self, app: Chervil) -> None:
        self._app = app
        self.warnings: list[str] = []  # about its definitions, for `chervil doctor`
        self.aliases: dict[str, str] = {}  # the name of the task that has each alias

    def define(self, function: Callable[..., Any], options: dict[str, Any]) -> Task:
        """Makes and registers a task. Of two with one name, a `Celery` app keeps the first."""
        task = make_task(self._app, function, options)
        self.check_options(task.name, options.get("base") or self._app.Task, options)
        earlier = self.get(task.name)
        if earlier is not None and not _is_same(first := _function_of(earlier), _function_of(task)):
            keeps_first = self._app.conf.is_celery
            self._warn(
                f"The task name {task.name!r} is given to both {_place(first)} and {_place(function)}, and "
                f"only the {'first' if keeps_first else 'second'} will run. Give each a name= of its own.",
                DuplicateTaskNameWarning,
            )
            if keeps_first:
                return earlier
        return self._app.register_task(task)

    def check_options(self, name: str, base: type[Task], options: Mapping[str, Any]) -> None:
        """A name that the task's own base class declares is the program's, whatever it looks like."""
        for option in options.keys() - _OPTIONS:
            if any(option in vars(each) for each in base.__mro__ if each not in Task.__mro__):
                continue
            if option in _MISPLACED and options[option] is not None:
                raise InvalidOption(
                    f"{option} is not an option of a task, and would do nothing for {name}. "
                    f"{_MISPLACED[option]} To keep it as an attribute, declare it in the task's base class."
                )
            if not hasattr(Task, option) and (near := get_close_matches(option, _OPTIONS, 1, 0.8)):
                self._warn(f"{option} of {name} is not an option. Did you mean {near[0]}?", CeleryWarning)

    def _warn(self, text: str, kind: type[Warning]) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            warnings.warn(text, kind, stacklevel=1)

    def __setitem__(self, name: str, task: Task | type[Task]) -> None:
        task = task() if isinstance(task, type) else task
        task.name, task.app = task.name or name, self._app
        self._add_aliases(name, [task.aliases] if isinstance(task.aliases, str) else task.aliases)
        super().__setitem__(name, task)
        annotate(task, self._app.conf.peek("task_annotations"))
        task.on_bound(self._app)

    def _add_aliases(self, name: str, aliases: Sequence[str]) -> None:
        others = {alias: owner for alias, owner in self.aliases.items() if owner != name and owner in self}
        own = [units.name("An alias", alias) for alias in aliases if alias != name]
        for claimed in (name, *own):
            if claimed in others or (claimed != name and claimed in self):
                raise InvalidOption(
                    f"Jobs named {claimed!r} would go to both {others.get(claimed, claimed)} and {name}. "
                    "Remove the alias, or the old task."
                )
        self.aliases = others | dict.fromkeys(own, name)

    def find(self, name: str) -> Task | None:
        """The task that has this name or alias."""
        return self.get(self.aliases.get(name, name))

    def with_aliases(self) -> dict[str, Task]:
        """The tasks, by every name that their jobs may have."""
        return {name: task for name in (*self, *self.aliases) if (task := self.find(name))}

    def register(self, task: Task | type[Task]) -> None:
        self._app.register_task(task)

    def make_builtin(self, name: str, function: Callable[..., Any]) -> Task:
        """A task that stays out of the registry, so that no task-wide setting or annotation reaches it."""
        options = {"name": name, "base": Task, "bind": True, "soft_time_limit": None, "track_started": False}
        return make_task(self._app, function, options | {"ignore_result": False})

    def __missing__(self, name: str) -> Task:
        if (task := self.find(name)) is None:
            raise NotRegistered(name)
        return task

    def unregister(self, task: Task | str) -> None:
        del self[self[task if isinstance(task, str) else task.name].name]


def make_task(app: Chervil, function: Callable[..., Any], options: dict[str, Any]) -> Task:
    """Each task is the one instance of a class of its own, with its options as attributes, as in Celery."""
    attributes = dict(options)
    base = attributes.pop("base", None) or app.Task
    is_bound = attributes.pop("bind", False)
    if attributes.get("pydantic"):
        function = with_models(function, attributes, app.conf.is_celery)
    attributes.update(
        name=attributes.get("name") or app.gen_task_name(function.__name__, function.__module__),
        run=function if is_bound else staticmethod(function),
        __wrapped__=function if is_bound else staticmethod(function),
        __name__=function.__name__,
        __doc__=function.__doc__,
        __module__=function.__module__,
        app=app,
    )
    task: Task = type(function.__name__, (base,), attributes)()
    return task


def _function_of(task: Task) -> Any:
    return inspect.unwrap(getattr(task.run, "__func__", task.run))


def _place(function: Any) -> str:
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    return f"{function.__name__} ({code.co_filename}:{code.co_firstlineno})" if code else repr(function)


def _is_same(first: Any, second: Any) -> bool:
    """Whether two functions are one definition, as when a module is imported twice.

    A decorator or a factory makes many functions at one place, which differ in what they enclose.
    """

    def enclosed(function: Any) -> list[int]:
        values = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
        return [id(value) for value in values.values()]

    try:
        return first is second or (_place(first) == _place(second) and enclosed(first) == enclosed(second))
    except ValueError:  # it encloses a name that is yet to be bound, such as its own
        return False


def annotate(task: Task, annotations: object) -> None:
    """Applies `task_annotations` as Celery does: the first match by name, and then the first for "*"."""
    if not annotations or vars(task).get("_annotations") is annotations:
        return
    vars(task)["_annotations"] = annotations
    vars(task).pop("sender", None)  # it has read the task's options
    sources = [
        _source(each) for each in (annotations if isinstance(annotations, list | tuple) else [annotations])
    ]
    kind = type(task)
    for key, method, arguments in ((task.name, "annotate", (task,)), ("*", "annotate_any", ())):
        for name, value in _first(_ask(each, key, method, arguments) for each in sources).items():
            if name.startswith("@"):  # a decorator of the method
                name, value = name[1:], value(getattr(kind, name[1:]))
            setattr(kind, name, value)


def _source(given: object) -> object:
    return resolve_name(given)() if isinstance(given, str) else given


def _ask(source: object, key: str, method: str, arguments: tuple[object, ...]) -> Any:
    if isinstance(source, Mapping):
        return source.get(key)
    return getattr(source, method)(*arguments) if hasattr(source, method) else None


def _first(answers: Iterable[Mapping[str, Any] | None]) -> Mapping[str, Any]:
    return next((answer for answer in answers if answer is not None), {})


def import_name(module_name: str) -> str:
    """The name under which another process imports a module, even the one that runs as a script."""
    if module_name not in MAIN_MODULES:
        return module_name
    module = sys.modules[module_name]
    if spec := getattr(module, "__spec__", None):
        return str(spec.name)
    return Path(getattr(module, "__file__", "__main__")).stem


def module_of(app: Chervil) -> str:
    """A module in which `load_app` finds `app`. For an app from a factory, it is not `app.module`."""
    for name in [app.module, *(task.__module__ for task in app.tasks.values()), *list(sys.modules)]:
        if any(value is app for value in list(getattr(sys.modules.get(name), "__dict__", {}).values())):
            return name
    return app.module


def import_related(packages: Iterable[str], related_name: str | None) -> None:
    for package in packages:
        import_module(package)
        if related_name and module_exists(f"{package}.{related_name}"):
            import_module(f"{package}.{related_name}")


def module_exists(path: str) -> bool:
    """Imports the module's parent packages only. An error inside one of them is raised."""
    if path in sys.modules:
        return True
    package = path.rpartition(".")[0]
    if package and not (module_exists(package) and hasattr(import_module(package), "__path__")):
        return False
    return find_spec(path) is not None


class Decorator(Protocol):
    """The type of `app.task(...)`, which lets a checker see a task's arguments and result."""

    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...

    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class BindingDecorator(Protocol):
    """The type of `app.task(bind=True)`, which hides the function's first parameter."""

    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> AsyncTask[P, R]: ...

    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> Task[P, R]: ...
