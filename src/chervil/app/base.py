"""The application: its settings, its tasks and its store."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, tzinfo
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from chervil import canvas, signals
from chervil.app import current
from chervil.app.control import Control
from chervil.app.job import Job
from chervil.app.loader import CONFIG_VARIABLE, import_related, module_of
from chervil.app.producer import Sender, read_arguments
from chervil.app.registry import MAIN_MODULES, TaskDecorator, TaskRegistry, annotate, import_name, make_task
from chervil.app.request import current_request, running_request
from chervil.app.result_sets import GroupResult as Group
from chervil.app.results import AsyncResult as Result
from chervil.app.task import Task as BaseTask
from chervil.beat.api import Scheduling
from chervil.canvas.workflow import Workflow
from chervil.client import setup
from chervil.client.client import Client
from chervil.client.routes import Router
from chervil.client.settings import CELERY_DEFAULTS, DEFAULTS, Settings, check_settings, read_object
from chervil.exceptions import ImproperlyConfigured
from chervil.signals import Milestone, Signal
from chervil.store import open_store
from chervil.store.records import Query, State
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app.task import Task
    from chervil.queues import AsyncQueue, Queue
    from chervil.queues.handlers import Handler

_CELERYS_PARTS = ("loader", "amqp", "events", "log", "control", "fixups")


def refuse_replaced_parts(arguments: dict[str, Any]) -> None:
    for part in _CELERYS_PARTS:
        if arguments.pop(part, None):
            raise ImproperlyConfigured(
                f"{part}= replaces a part of Celery that Chervil does not have. Use settings and signals."
            )


class Configuring:
    """A mixin of `Chervil`."""

    conf: Settings
    namespace: str | None
    _tasks: TaskRegistry
    configured = False
    finalized = False

    @cached_property
    def on_configure(self) -> Signal:
        return Milestone("on_configure")

    @cached_property
    def on_after_configure(self) -> Signal:
        return Milestone("on_after_configure")

    @cached_property
    def on_after_finalize(self) -> Signal:
        return Signal("on_after_finalize")

    def config_from_object(
        self, obj: object, silent: bool = False, force: bool = False, namespace: str | None = None
    ) -> None:
        """Takes a mapping, class, module or instance, or its import name, and reads it on first use.

        `force` reads it now, and `silent` lets the module be missing.
        """
        self.namespace = namespace or self.namespace
        self.conf.load_from(lambda: self._read(obj, silent))
        if force:
            self.conf.load()

    def config_from_envvar(self, variable_name: str, silent: bool = False, force: bool = False) -> None:
        if module := os.environ.get(variable_name):
            self.config_from_object(module, silent, force)
        elif not silent:
            raise ImproperlyConfigured(
                f"{variable_name} is not set. Set it to the name of a settings module."
            )

    def add_defaults(self, fun: Mapping[str, Any] | Callable[[], Mapping[str, Any]]) -> None:
        self.conf.add_defaults(fun)

    @property
    def timezone(self) -> tzinfo:
        return self.conf.zone

    def now(self) -> datetime:
        return datetime.now(self.timezone)

    @property
    def current_task(self) -> Task | None:
        request = current_request.get()
        return self._tasks.get(request.task) if request else None

    @property
    def current_worker_task(self) -> Task | None:
        request = running_request()
        return self._tasks.get(request.task) if request else None

    @property
    def loader(self) -> SimpleNamespace:
        """Programs call `app.loader.import_default_modules()` to list their tasks."""
        return SimpleNamespace(import_default_modules=cast("Chervil", self).import_tasks)

    def before_settings_load(self) -> None:
        self.configured = True
        self._announce(self.on_configure)

    def after_settings_load(self) -> None:
        self.after_setting_change("task_annotations")
        self._announce(self.on_after_configure, source=self.conf)

    def after_setting_change(self, key: str) -> None:
        if key == "task_annotations":
            for task in list(self._tasks.values()):
                annotate(task, self.conf.peek(key))

    def _announce(self, signal: Signal, **named: Any) -> None:
        """A receiver's error is raised, since going on would silently lose the schedules that it declares."""
        for _, response in signal.send(self, **named):
            if isinstance(response, Exception):
                raise response

    def _complete_configuration(self) -> None:
        """For receivers that were connected after a setting had been read."""
        self.before_settings_load()
        self.conf.load()
        self.after_settings_load()

    def _read_config_module(self) -> dict[str, Any]:
        module = os.environ.get(CONFIG_VARIABLE)
        return (
            self._read(module) if module and cast("Chervil", self).defaults["read_celery_environment"] else {}
        )

    def _read(self, source: object, silent: bool = False) -> dict[str, Any]:
        try:
            source = resolve_name(source) if isinstance(source, str) else source
        except (ImportError, AttributeError) as error:
            if silent:
                return {}
            raise ImproperlyConfigured(f"The settings in {source!r} cannot be imported: {error}") from error
        if type(source).__module__ == "django.conf":
            import_module("django.core.signals").setting_changed.connect(self._follow_django)
        return read_object(source, self.namespace)

    def _follow_django(self, setting: str, **_: Any) -> None:
        """Test suites turn eager mode on with `override_settings`."""
        if keys := read_object({setting: None}, self.namespace):
            self.conf.reload(keys)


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


class Chervil(Configuring, Registering, Scheduling):
    """Makes no connection and reads no configuration until it is first used."""

    defaults: ClassVar[Mapping[str, Any]] = DEFAULTS

    def __init__(
        self,
        main: str | None = None,
        *,
        store: str | None = None,
        broker: str | None = None,
        backend: str | None = None,
        include: Sequence[str] | None = None,
        task_cls: type[BaseTask] | str | None = None,
        config_source: object = None,
        namespace: str | None = None,
        set_as_current: bool = True,
        tasks: Mapping[str, BaseTask] | None = None,
        changes: Mapping[str, Any] | None = None,
        strict_typing: bool = True,
        config_source_silent: bool = False,
        autofinalize: bool = True,  # an app is usable at any time, so there is nothing to forbid
        **settings: Any,
    ) -> None:
        refuse_replaced_parts(settings)
        self.main = main
        self.namespace = namespace
        self.strict_typing = strict_typing
        self.task_cls = task_cls or self.task_cls
        Registering.__init__(self)
        self.conf = Settings(self.defaults, self)
        self.conf.load_from(self._read_config_module)
        self.conf.update(changes or {})
        named = {"store_url": store, "broker_url": broker, "result_backend": backend, "include": include}
        self.conf.update({key: value for key, value in named.items() if value is not None}, **settings)
        self.control = Control(self)
        self.module, self._home = _defining_module(self)
        self.handlers: dict[str, Handler] = {}  # by queue
        self._client: Client | None = None
        self._derived = (-1, Router(None), False)
        self._senders = lru_cache(1_024)(lambda name, revision: Sender(self, name, None))
        if os.environ.get("DJANGO_SETTINGS_MODULE"):
            import_module("chervil.contrib.django.fixup").install(self)
        if config_source is not None:
            self.config_from_object(config_source, silent=config_source_silent)
        for name, task in (tasks or {}).items():
            self._tasks[name] = task
        if set_as_current:
            self.set_current()

    # Configuration

    def set_current(self) -> None:
        current.set_current_app(self)

    set_default = set_current

    def finalize(self) -> None:
        """Sends the three signals, once. Workers and schedulers call it when their imports are done."""
        if self.finalized:
            return
        self.finalized = True
        self.before_settings_load()
        self.conf.load()
        self._declare(self._periodic)
        self._announce(self.on_after_configure, source=self.conf)
        self._announce(self.on_after_finalize)

    @property
    def router(self) -> Router:
        return self._derive()[1]

    @property
    def is_eager(self) -> bool:
        return self._derive()[2]

    def _derive(self) -> tuple[int, Router, bool]:
        """Every call needs these, and settings are too slow to read each time."""
        conf = self.conf
        if self._derived[0] != conf.revision:
            self._complete_configuration()
            self._derived = conf.revision, Router(conf.task_routes), bool(conf.task_always_eager)
        return self._derived

    # Queues, whose code is loaded on first use, since it brings much of the worker's with it

    def queue(self, name: str) -> Queue:
        return cast("Queue", import_module("chervil.queues").Queue(self, name))

    def async_queue(self, name: str) -> AsyncQueue:
        return cast("AsyncQueue", import_module("chervil.queues").AsyncQueue(self, name))

    # Jobs

    def send_task(
        self,
        name: str,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Result:
        """Sends a task by its name, which this process need not have."""
        return self._sender_of(name).send(*read_arguments(args, kwargs), options)

    async def asend_task(
        self,
        name: str,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Result:
        return await self._sender_of(name).asend(*read_arguments(args, kwargs), options)

    def _sender_of(self, name: str) -> Sender:
        return self._senders(units.name("A task's name", name), self.conf.revision)

    def AsyncResult(self, task_id: str) -> Result:
        return Result(task_id, self)

    def signature(self, varies: Any, *args: Any, **options: Any) -> canvas.Signature:
        return canvas.signature(varies, *args, app=self, **options)

    @cached_property
    def GroupResult(self) -> type[Group]:
        """The class, with `restore` reading this app's store."""
        return type("GroupResult", (Group,), {"bound_app": self})

    def workflow(self, workflow_id: str) -> Workflow:
        """A workflow has the id of the result that sending it gave."""
        return Workflow(self, units.name("A workflow's id", workflow_id))

    def job(self, job_id: str) -> Job | None:
        [record] = self.client.records([units.name("A job's id", job_id)])
        return Job(self, record) if record else None

    def jobs(
        self, state: str | None = None, queue: str | None = None, name: str | None = None
    ) -> Iterator[Job]:
        """Every job that matches, read a page at a time."""
        query = Query(queue=queue, name=name, state=units.member("state", state, State) if state else None)
        return (Job(self, record) for record in self.client.scan(query))

    def dead_letters(self, queue: str | None = None) -> Iterator[Job]:
        return self.jobs(State.FAILED, queue)

    def counts(self) -> dict[str, dict[State, int]]:
        """The number of jobs, by queue and state."""
        return self.client.store.count()

    # The store

    @property
    def client(self) -> Client:
        return self._client or self._connect()

    def _connect(self) -> Client:
        with self._lock:
            self._complete_configuration()
            if self._client is None:
                check_settings(self.conf)
                url = setup.store_url(self.conf, self._home)
                self.store_url = url or ""
                self._client = _open_client(self.conf, url, lambda: import_name(module_of(self)))
            return self._client

    def close(self) -> None:
        """Closes connections. The app can be used again, and then reads its settings anew."""
        with self._lock:
            client, self._client = self._client, None
        if client is not None:
            self.conf.touch()
            client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def worker_main(self, argv: Sequence[str] | None = None) -> None:
        """Runs the command line for this app, as in `app.worker_main(["worker", "-l", "info"])`."""
        import_module("chervil.admin.cli").main(argv, obj=self)

    start = worker_main

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.main or self.module}>"


class Celery(Chervil):
    """Chervil with Celery's defaults."""

    defaults = CELERY_DEFAULTS


def _open_client(conf: Settings, store_url: str | None, app_module: Callable[[], str]) -> Client:
    options = setup.store_options(conf)
    store = None if store_url is None else open_store(store_url, options)
    stream_bytes = units.whole_number("max_stream_bytes", conf.max_stream_bytes, 1, 2**40)
    rest = setup.payload_codec(conf), setup.status_codec(conf), app_module, stream_bytes
    if store is not None and conf.broker_url is None:
        client = Client(store, *rest)
    else:
        from chervil.broker.broker import Broker
        from chervil.broker.client import BrokerClient

        client = BrokerClient(Broker(conf), store, *rest)
    client.call_timeout = options.timeout
    return client


def _defining_module(app: Chervil) -> tuple[str, Path]:
    """The name and folder of the module that is making `app`, looking past the `__init__` of subclasses."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is app:
        frame = frame.f_back
    file = frame.f_globals.get("__file__")
    return frame.f_globals.get("__name__", "__main__"), Path(file).resolve().parent if file else Path.cwd()
