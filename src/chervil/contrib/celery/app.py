"""Presents a `celery.Celery` app to the worker: its settings, its tasks' options and its commands."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import celery
from celery.app.annotations import resolve_all
from celery.worker import state as worker_state

from chervil import states
from chervil.app.host import HostApp
from chervil.app.registry import make_task
from chervil.app.task import Task
from chervil.broker.client import BrokerBackend
from chervil.client.backend import Backend
from chervil.client.celery_settings import ROWS
from chervil.client.sync_async import AWAITED
from chervil.contrib.celery import checks, records, settings
from chervil.contrib.celery.broker import GuestBroker
from chervil.contrib.celery.lifecycle import Lifecycle, Worker
from chervil.contrib.celery.results import stored_state
from chervil.exceptions import ImproperlyConfigured
from chervil.store.records import ClaimedJob, Outcome, SourceKind
from chervil.utils.redaction import redact
from chervil.worker.config import Flags, WorkerConfig

if TYPE_CHECKING:
    from chervil.app.execution import TaskExecutor
    from chervil.app.outcomes import Outcomes
    from chervil.contrib.celery.adapter import TracerAdapter
    from chervil.worker.control import WorkerContext
    from chervil.worker.control.commands import ControlCommands
    from chervil.worker.runner import Adapter

log = logging.getLogger("chervil.worker")

_TASK_OPTIONS = ("time_limit", "soft_time_limit", "rate_limit", "queue", "send_events")
_UNSTARTED = (states.PENDING, "RECEIVED", states.RETRY)


class CeleryHost(HostApp):
    def __init__(self, guest: celery.Celery) -> None:
        super().__init__(guest.main, set_as_current=False)
        self.guest = guest
        self.worker = Worker(self)
        self.conf.load_from(partial(settings.for_worker, self.guest))

    def import_tasks(self) -> None:
        overrides = self.conf.overrides
        self.guest.conf.update({name: overrides[name] for name in overrides if name in ROWS})
        self.guest.set_current()
        self.guest.loader.init_worker()

    def finalize(self, auto: bool = False) -> None:
        self.guest.finalize()
        self.refresh()
        self.finalized = True

    def refresh(self) -> None:
        """Reads the guest's settings and tasks again, since its start-up code may change both."""
        self.conf.load_from(partial(settings.for_worker, self.guest))
        self.close()
        self._tasks.clear()
        for name, task in self.guest.tasks.items():
            options = {key: value for key in _TASK_OPTIONS if (value := getattr(task, key, None)) is not None}
            options |= {"name": name, "base": Task, "acks_late": not _opts_out(task)}
            self.register_task(make_task(self, _described_only, options))

    def send_task(self, name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        return self.guest.send_task(name, args, kwargs, *more, **options)

    async def asend_task(self, name: str, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        return await AWAITED.run(partial(self.send_task, name, args, kwargs, **options))

    def AsyncResult(self, task_id: str, **options: Any) -> Any:
        return self.guest.AsyncResult(task_id, **options)

    def refusals(self) -> list[str]:
        return list(checks.refusals(self.guest, self.conf))

    def refuse_what_is_skipped(self) -> None:
        if refusals := self.refusals():
            raise ImproperlyConfigured("\n  ".join(["This Celery app needs Celery's own worker:", *refusals]))

    def prepare_worker(self, flags: Flags) -> WorkerConfig:
        config = self.worker.prepare(flags)
        self.refuse_what_is_skipped()
        return config

    def banner_rows(self) -> dict[str, list[str]]:
        names = sorted(name for name in self.tasks if not name.startswith("celery."))
        return {
            "tasks": [name if self.tasks[name].acks_late else f"{name} (at most once)" for name in names],
            "backend": [redact(self.guest.backend.as_uri()) or type(self.guest.backend).__name__],
            "celery": [f"{celery.__version__}, whose tracer runs the tasks"],
            "reruns": ["a task whose process dies runs again, unless it sets acks_late=False"],
        }

    def open_relay(self, config: WorkerConfig) -> Lifecycle:
        return Lifecycle(self.worker, config)

    def open_adapter(
        self, source: SourceKind, hostname: str, executor: Callable[[str], TaskExecutor], outcomes: Outcomes
    ) -> Adapter:
        from chervil.contrib.celery.adapter import TracerAdapter  # after the app has patched what it will
        from chervil.contrib.celery.record_adapter import RecordTracerAdapter

        kind = RecordTracerAdapter if source == SourceKind.STORE else TracerAdapter
        return kind(self, hostname, executor, outcomes)

    def interrupted(self, job: ClaimedJob) -> Outcome:
        from chervil.contrib.celery.reruns import interrupted  # a sender never needs the worker's modules

        return interrupted(job)

    def revoked_ids(self) -> Collection[str]:
        return cast("Collection[str]", worker_state.revoked)

    def revoked_stamps(self) -> Mapping[str, Any]:
        return cast("Mapping[str, Any]", worker_state.revoked_stamps)

    def announce_signal(self, adapter: Adapter, job: ClaimedJob, signal: int) -> None:
        try:
            cast("TracerAdapter", adapter).announce_signal(job, signal)
        except Exception as error:
            log.warning("%s gets its signal, but could not be shown as revoked. %r", job.id, error)

    def commands(self, parts: WorkerContext, control: ControlCommands) -> object:
        worker = self.worker
        state = SimpleNamespace(app=self.guest, hostname=worker.hostname, consumer=worker, tset=set)
        own = {name: partial(command, state) for name, command in checks.custom_commands().items()}
        revoke = partial(self._revoke, parts, control)
        return SimpleNamespace(**{"revoke": revoke, "terminate": partial(revoke, terminate=True)} | own)

    def _revoke(self, parts: WorkerContext, control: ControlCommands, task_id: Any, **options: Any) -> Any:
        """Also shows the state at once, since the message may be far back in its queue, or delayed."""
        answer, backend = control.revoke(task_id, **options), self.guest.backend
        held = parts.on_loop(lambda: {job.id for job in parts.held()})
        for each in task_id if isinstance(task_id, list) else [task_id]:
            try:
                if each not in held and stored_state(backend, each) in _UNSTARTED:
                    backend.mark_as_revoked(each, reason="revoked")
            except Exception as error:
                log.warning("%s will show as revoked only when its message arrives. %r", each, error)
        return answer

    def _connect(self) -> Backend:
        with self._lock:
            if self._client is None and settings.uses_store(self.guest):
                self._client = records.open_for_worker(self.conf, self.guest)
                self.store_url = self.conf.store_url
            elif self._client is None and isinstance(client := super()._connect(), BrokerBackend):
                client.broker = GuestBroker(self.conf, self.guest)
            assert self._client is not None
            return self._client


def _described_only(*args: Any, **kwargs: Any) -> None:
    raise ImproperlyConfigured("Only Celery's tracer runs the tasks of a Celery app.")


def _opts_out(task: Any) -> bool:
    """Whether `acks_late=False` was written, and is not just Celery's default."""
    if task.acks_late:
        return False
    annotated = any("acks_late" in each for each in resolve_all(task.app.annotations, task))
    return (
        annotated or "acks_late" in _written_options(task) or settings.is_set(task.app.conf, "task_acks_late")
    )


def _written_options(task: Any) -> Iterator[str]:
    """Binding a task marks its class `__bound__`, and only then adds the defaults from the settings."""
    for kind in task.__class__.__mro__:
        if kind is not celery.Task:
            for name, value in vars(kind).items():
                if name == "__bound__":
                    break
                if value is not None:
                    yield name
