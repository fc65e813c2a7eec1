"""The life of a worker as a Celery app sees it: logging, worker signals and bootsteps.

What Celery runs in its main process runs in the supervisor, off the loop, so that it shares one memory.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from multiprocessing import util as process_util
from queue import SimpleQueue
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from celery import _state, platforms, signals
from celery.app import trace
from celery.exceptions import SoftTimeLimitExceeded
from celery.fixups.django import DjangoFixup
from celery.utils.log import ColorFormatter, mlevel
from celery.utils.timer2 import Timer
from msgspec.structs import asdict, replace

from chervil import signals as our_signals
from chervil.contrib.celery import checks, settings
from chervil.exceptions import ImproperlyConfigured
from chervil.signals import send_at_start
from chervil.store.records import ClaimedJob
from chervil.worker import time_limits
from chervil.worker.config import Flags, WorkerConfig, configure, node_name
from chervil.worker.logs import JsonFormatter, wants_json

if TYPE_CHECKING:
    from chervil.contrib.celery.app import CeleryHost

log = logging.getLogger("chervil.worker")

_CARRIED = "celery_worker"  # a key of the overrides, which is how it reaches a spawned child
_EXIT_SECONDS = 10.0


class Worker:
    """Stands for Celery's worker and its consumer: the sender of signals, and the parent of bootsteps."""

    def __init__(self, host: CeleryHost) -> None:
        self.app = host.guest
        self.steps: list[Any] = []
        self._made: list[Any] = []  # also steps that never start, since signals hold their receivers weakly
        self.controller = self.consumer = self
        self._host = host
        self._is_set_up = False
        our_signals.setup_logging.connect(self._set_up_logging)
        our_signals.worker_init.connect(self._init)  # sent only in a green pool's child
        our_signals.worker_process_init.connect(self._start_child)
        our_signals.worker_process_shutdown.connect(self._stop_child)

    def __getattr__(self, name: str) -> Any:
        try:
            return self._host.conf.overrides[_CARRIED][name]
        except KeyError:
            raise AttributeError(f"Chervil's worker has no {name!r}, which is Celery's own.") from None

    @cached_property
    def timer(self) -> Any:
        return Timer(on_error=lambda error: log.error("A timer's call raised %r", error, exc_info=error))

    @property
    def task_consumer(self) -> SimpleNamespace:
        """Only says which queues are served, which is what receivers of `worker_ready` ask of it."""
        return SimpleNamespace(queues=list(self.app.amqp.queues.consume_from.values()))

    def prepare(self, flags: Flags) -> WorkerConfig:
        """Takes the steps of Celery's start in Celery's order."""
        host, app, name = self._host, self.app, node_name(flags.hostname)
        if flags.beat:
            raise ImproperlyConfigured("-B cannot fire a Celery app's schedules. Run `celery beat`.")
        host.refuse_what_is_skipped()
        own_options = {option.name: option.default for option in app.user_options["worker"]}
        facts = {"hostname": name, "pid": os.getpid(), "loglevel": mlevel(flags.loglevel)}
        facts |= {"logfile": host.conf.worker_log_file, "options": own_options | asdict(flags)}
        host.conf.override({_CARRIED: facts})
        trace.setup_worker_optimizations(app, name)
        send_at_start(signals.celeryd_init, name, instance=self, conf=app.conf, options=self.options)
        platforms.check_privileges(app.conf.accept_content)
        host.refresh()
        config = configure(host, flags)
        facts |= {"concurrency": config.autoscale or sum(config.slots), "pool_cls": config.pool}
        app.amqp.queues.select(flags.queues)
        app.amqp.queues.deselect(flags.exclude_queues)
        if not config.is_green:
            self._init()
        self._set_up_logging(self.loglevel, self.logfile)
        self._create_steps()
        send_at_start(signals.celeryd_after_setup, name, instance=self, conf=app.conf)
        host.refresh()
        # Receivers add queues through `app.amqp`, which also knows what the default queue is bound to.
        queues = app.amqp.queues
        host.conf["task_queues"] = [*queues.values(), *queues.consume_from.values()]
        send_at_start(signals.worker_before_create_process, self)
        return configure(host, replace(flags, queues=list(queues.consume_from) or flags.queues))

    def _init(self, **_: Any) -> None:
        send_at_start(signals.worker_init, self)

    def _set_up_logging(self, loglevel: int, logfile: str | None, **_: Any) -> None:
        hostname = getattr(self, "hostname", None)  # a dashboard has none
        self._has_own_logging = self.app.log.setup(loglevel, logfile, hostname=hostname)
        if wants_json(self._host.conf):
            for handler in (*logging.getLogger().handlers, *logging.getLogger("celery.task").handlers):
                if isinstance(handler.formatter, ColorFormatter):  # Celery's own, and not the app's
                    handler.setFormatter(JsonFormatter())

    def _create_steps(self) -> None:
        self._is_set_up = True
        for kind in (*checks.own_steps(self.app, "worker"), *checks.own_steps(self.app, "consumer")):
            with _naming(kind):
                self._made.append(step := kind(self, **self.options))
                step.include(self)

    def _start_child(self, **_: Any) -> None:
        app = self.app
        if not self._is_set_up:  # spawned, so it has inherited nothing
            trace.setup_worker_optimizations(app, self.hostname)
            for fixup in app._fixups:
                if isinstance(fixup, DjangoFixup):
                    fixup.on_worker_init(sender=self)
            self._create_steps()  # not started; add-ons connect their receivers as a step is made
        settings.make_sends_safe(app)
        process_util._run_after_forkers()  # type: ignore[attr-defined]  # drops Celery's inherited connections
        time_limits.soft_error = SoftTimeLimitExceeded
        _state._set_task_join_will_block(self.pool_cls not in ("gevent", "eventlet"))
        app.loader.init_worker_process()
        if app.conf.worker_redirect_stdouts and not self._has_own_logging:
            app.log.redirect_stdouts(app.conf.worker_redirect_stdouts_level)
        send_at_start(signals.worker_process_init, self.hostname)

    def _stop_child(self, **_: Any) -> None:
        signals.worker_process_shutdown.send(sender=self.hostname, pid=os.getpid(), exitcode=0)
        if sentry := sys.modules.get("sentry_sdk"):  # it flushes from a patch of billiard's child
            sentry.flush()


class Lifecycle:
    """The supervisor's `Relay`. It starts the bootsteps, and sends Celery's signals from a thread."""

    tells_shutdown = True

    def __init__(self, worker: Worker, config: WorkerConfig) -> None:
        self._worker = worker
        self._started: list[Any] = []
        self._beat_interval = config.heartbeat_interval
        self._beat_at = 0.0
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._sender = threading.Thread(target=self._deliver, name="chervil-signals", daemon=True)
        try:
            for step in worker.steps:
                with _naming(step):
                    step.start(worker)
                self._started.append(step)
        except BaseException:
            self._stop_steps()
            raise
        self._sender.start()

    def tell(self, signal: our_signals.Signal, **named: Any) -> None:
        """Safe in a signal handler."""
        sender = self._worker.hostname if "sig" in named else self._worker
        self._calls.put(partial(getattr(signals, str(signal.name)).send, sender=sender, **named))

    def tell_aborted(self, job: ClaimedJob, error: BaseException) -> None:
        """A child's `Request` tells the app, when the job goes to it once more as an ending."""

    def beat(self, now: float) -> None:
        if self._beat_interval and now >= self._beat_at and self._calls.empty():
            self._beat_at = now + self._beat_interval
            self.tell(our_signals.heartbeat_sent)

    def close(self) -> None:
        self._calls.put(self._worker.app.loader.shutdown_worker)
        self._calls.put(self._stop_steps)
        self.tell(our_signals.worker_shutdown)
        self._calls.put(None)
        self._sender.join(_EXIT_SECONDS)

    def _deliver(self) -> None:
        while call := self._calls.get():
            _despite_errors(call)

    def _stop_steps(self) -> None:
        for step in self._started:
            _despite_errors(partial(step.close, self._worker))
        for step in reversed(self._started):
            _despite_errors(partial(step.stop, self._worker))
        self._worker.timer.stop()
        consumers = checks.own_steps(self._worker.app, "consumer")
        for step in reversed(self._started):
            if type(step) in consumers and hasattr(step, "shutdown"):
                _despite_errors(partial(step.shutdown, self._worker))


def _despite_errors(call: Callable[[], object]) -> None:
    try:
        call()
    except Exception:
        log.exception("The app's hook %r failed", call)


@contextmanager
def _naming(step: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ImproperlyConfigured(f"The bootstep {step.name} cannot start: {error!r}") from error
