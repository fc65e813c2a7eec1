"""Starts a worker's parts in order, runs it, and takes it apart in reverse."""

from __future__ import annotations

import logging
import os
import resource
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from chervil import signals
from chervil.app.failure_signals import Node
from chervil.app.host import HostApp
from chervil.app.loader import celery_imports
from chervil.app.outcomes import Outcomes
from chervil.beat.celery_scheduler import scheduler_class
from chervil.beat.entries import CodeEntries
from chervil.broker import broker_of
from chervil.client.limits import note_task_rates
from chervil.client.routes import queue_name
from chervil.client.settings import Settings
from chervil.client.worker_registry import note_served
from chervil.exceptions import ImproperlyConfigured
from chervil.store import is_in_memory
from chervil.store.protocol import Store
from chervil.utils import units
from chervil.worker.beat import BeatProgram, EmbeddedBeat, SchedulerCheck
from chervil.worker.catalog import Catalog
from chervil.worker.channel import DESCRIPTORS_PER_CHILD
from chervil.worker.config import Flags, WorkerConfig, configure, node_name
from chervil.worker.control import WorkerContext
from chervil.worker.control.dispatcher import open_control
from chervil.worker.executors.child import ChildProgram
from chervil.worker.executors.pool import Pool
from chervil.worker.fetcher import Fetcher
from chervil.worker.forkserver import ForkServer, Program
from chervil.worker.lease_renewer import LeaseRenewer
from chervil.worker.lifecycle_signals import Relay, RelayProgram, SignalRelay
from chervil.worker.logs import set_up_logging
from chervil.worker.loop import WorkerLoop
from chervil.worker.maintenance import describe_this_process
from chervil.worker.registration import Registration
from chervil.worker.services import Services

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.broker.broker import Broker

log = logging.getLogger("chervil.worker")

_OWN_DESCRIPTORS = 48  # the supervisor's, apart from its children's pipes
_NO_TASKS = "none: import the modules that define them, or list them in include="


def run_worker(app: Chervil, app_name: str, flags: Flags) -> None:
    """`app_name` is how a spawned child finds the app. Returns when the worker has stopped."""
    config = prepare(app, flags)
    _allow_open_files(config.autoscale or len(config.slots))
    node, catalog, outcomes = config.node(app), Catalog(app, config.is_green), Outcomes(app)
    if isinstance(app, HostApp):
        outcomes.interrupted = app.interrupted
    info = describe_this_process(config.name, config.queues, sum(config.slots))
    with ExitStack() as stack:
        registration = None
        if app.client.keeps_records:
            _check(app.client.store, config)
            registration = Registration(app, info, config.lease, catalog.limits, list(app.handlers))
            stack.enter_context(registration)
            note_served(app.client.store)
            tasks = app.tasks.with_aliases()
            note_task_rates(app.client.store, {name: tasks[name].rate_limit for name in catalog.rate_limited})
        else:
            _refuse_what_needs_records(app, catalog)
        print(banner(app, config), flush=True)
        if not isinstance(app, HostApp):
            for warning in celery_imports(app, app_name):
                log.warning("%s", warning)
        if flags.purge:
            print(f"Purged jobs: {app.control.purge(config.queues)}.", flush=True)
        if flags.beat and scheduler_class(app) is None:
            CodeEntries(app)()  # a bad entry stops the worker from starting
        signals.worker_before_create_process.send_or_raise(node)
        app.client.disconnect()  # so that children inherit no connection
        programs: dict[str, Program] = {
            "Child": ChildProgram(app, app_name, config, catalog),
            "Signals": RelayProgram(app, app_name, config),
            "Beat": BeatProgram(app, app_name, config),
        }
        forkserver = stack.enter_context(closing(ForkServer(config.start_method, programs)))
        services = stack.enter_context(Services(app, info, config.lease))
        loop = services.loop
        loop.executor = pool = Pool(config, catalog, outcomes, forkserver, loop)
        pool.fill_vacancies(time.monotonic())  # children start while the rest connects
        relay = app.open_relay(config) if isinstance(app, HostApp) else SignalRelay(node, config, forkserver)
        services.callback(relay.close)
        outcomes.on_aborted = relay.tell_aborted
        beat = services.enter_context(closing(EmbeddedBeat(forkserver))) if flags.beat else None
        if beat:
            loop.after_turn.append(beat.keep_running)
        elif registration:
            services.callback(SchedulerCheck(app, app_name, config.lease).close)
        if config.burst:
            loop.after_turn.append(pool.fail_if_hopeless)
        if registration:
            services.add_store(registration, app.client.statuses.seal_error, catalog.at_most_once)
        if broker := broker_of(app.client):
            _add_broker(services, broker, config, catalog)
        if flags.metrics_port is not None:
            server = services.open_port(
                flags.metrics_port, flags.metrics_host, partial(_failed_start, pool, beat)
            )
            print(f"Metrics and probes are at {server.url}", flush=True)
        services.enter_context(_stopped_by_signals(loop, relay, app.conf))
        parts = WorkerContext(
            app, config, catalog, outcomes, pool, services.meter, loop, info, registration, broker
        )
        services.enter_context(open_control(parts, services.describe))
        services.run(partial(_say_ready, config, loop, relay), config.burst, config.shutdown_timeout)
    if not relay.tells_shutdown:
        signals.worker_shutdown.send(node)


def prepare(app: Chervil, flags: Flags) -> WorkerConfig:
    if flags.accept_store_risks:  # for the jobs that its tasks send, too
        app.conf.override({"store_accept_risks": True})
        app.close()
    app.import_tasks()
    app.finalize()
    if isinstance(app, HostApp):
        return app.prepare_worker(flags)
    name = node_name(flags.hostname, app.conf)
    signals.celeryd_init.send_or_raise(
        name, instance=Node(app, name, os.getpid()), conf=app.conf, options=asdict(flags)
    )
    config = configure(app, flags)
    if not config.is_green:
        signals.worker_init.send_or_raise(config.node(app))
    set_up_logging(app.conf, flags.loglevel)
    signals.celeryd_after_setup.send_or_raise(name, instance=config.node(app), conf=app.conf)
    return configure(app, flags)  # again, since receivers may have changed settings or added tasks


def banner(app: Chervil, config: WorkerConfig) -> str:
    client, broker = app.client, broker_of(app.client)
    rows = {
        "store": [client.store.location] if client.keeps_records else [],
        "broker": [broker.transport.location] if broker else [],
        "backend": [broker.backend.location] if broker and broker.backend else [],
        "pool": [_pool(app, config)],
        "queues": [", ".join(config.queues)],
        "not served": [
            f"{queue} (add it to -Q here, or start another worker)" for queue in _unserved(app, config)
        ],
        "tasks": sorted(app.tasks) or ([] if app.handlers else [_NO_TASKS]),
        "handlers": sorted(app.handlers),
    }
    if isinstance(app, HostApp):
        rows |= app.banner_rows()
    lines = [
        f"  {label if index == 0 else '':<12}{value}"
        for label, values in rows.items()
        for index, value in enumerate(values)
    ]
    return "\n".join([f"Chervil worker {config.name}", *lines])


def _pool(app: Chervil, config: WorkerConfig) -> str:
    children, slots = len(config.slots), sum(config.slots)
    at_once = f"{slots} at once"
    if config.pool == "threads":
        at_once += "; to stop one, its process is killed, and its other jobs run again"
    elif config.is_green:
        at_once += "; to stop one that never yields, its process is killed; `async def` tasks fail here"
    elif config.autoscale:
        sizes = f"{children} to {config.autoscale}"
        return f"{config.pool}, {sizes} child processes ({config.start_method}), one job each"
    elif slots > children:
        has_sync = any(not task.is_async for task in app.tasks.values())
        at_once = f"up to {slots} coroutines at once" + (", or one sync task a process" if has_sync else "")
    noun = "child process" if children == 1 else "child processes"
    return f"{config.pool}, {children} {noun} ({config.start_method}), {at_once}"


def _unserved(app: Chervil, config: WorkerConfig) -> list[str]:
    queues = {
        str(queue_name(route.get("queue"))) for route in app.router.fixed_routes() if route.get("queue")
    }
    queues.update(app.handlers)
    for task in app.tasks.values():
        with suppress(Exception):  # a routing function may need a real call's arguments
            queues.add(task.sender.plan((), {}, {}).queue)
    return sorted(queues.difference(config.queues))


def _add_broker(services: Services, broker: Broker, config: WorkerConfig, catalog: Catalog) -> None:
    from chervil.broker.source import BrokerSource

    if risk := broker.transport.loss_risk():
        _refuse_unless_accepted(risk, config)
    source = BrokerSource(broker, config.queues, config.lease, catalog.rate_limited, config.burst)
    renewer = services.enter_context(closing(LeaseRenewer(source, config.lease, services.loop.wake)))
    fetcher = services.add(Fetcher(services.loop, source, renewer, config.queues, catalog.at_most_once))
    if config.burst:
        fetcher.has_lapsed = source.has_lapsed


def _allow_open_files(children: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _OWN_DESCRIPTORS + DESCRIPTORS_PER_CHILD * children
    if needed > hard:
        raise ImproperlyConfigured(
            f"{children} child processes need {needed} open files, and the limit is {hard}. "
            "Raise it (ulimit -n), lower -c, or use -P threads."
        )
    # Twice over, since a child that is leaving overlaps with its successor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 2 * needed), hard), hard))


def _refuse_what_needs_records(app: Chervil, catalog: Catalog) -> None:
    limited = (name for name, limits in catalog.limits.items() if limits and limits.concurrency)
    needs = [f"concurrency_limit of {name}" for name in limited]
    needs += [f"uses of {name}" for name, task in app.tasks.items() if task.uses]
    needs += [f"The handler of the queue {queue!r}" for queue in app.handlers]
    if needs:
        app.client.require_records(needs[0])


def _check(store: Store, config: WorkerConfig) -> None:
    if is_in_memory(store):
        raise ImproperlyConfigured("An in-memory store belongs to one process. Give the worker a file.")
    for risk in store.check():
        if risk.is_fatal:
            _refuse_unless_accepted(risk.message, config)
        log.warning(risk.message)


def _refuse_unless_accepted(risk: str, config: WorkerConfig) -> None:
    if not config.accept_store_risks:
        raise ImproperlyConfigured(f"{risk} To run anyway, pass --accept-store-risks.")


def _failed_start(pool: Pool, beat: EmbeddedBeat | None) -> str | None:
    if pool.cannot_start:
        return "The worker's child processes fail to start. See its log."
    if beat and beat.cannot_start:
        return "The worker's scheduler fails to start. See its log."
    return None


def _say_ready(config: WorkerConfig, loop: WorkerLoop, relay: Relay) -> None:
    print(f"{config.name} ready.", flush=True)
    relay.tell(signals.worker_ready)
    loop.after_turn.append(relay.beat)


@contextmanager
def _stopped_by_signals(loop: WorkerLoop, relay: Relay, conf: Settings) -> Iterator[None]:
    """As in Celery, SIGQUIT is a cold stop, and so is SIGTERM under `REMAP_SIGTERM=SIGQUIT`.

    A `Celery` app also takes no notice of a second SIGTERM.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    grace = units.seconds("worker_soft_shutdown_timeout", conf.worker_soft_shutdown_timeout or 0)
    cold = {signal.SIGQUIT, *([signal.SIGTERM] if os.environ.get("REMAP_SIGTERM") == "SIGQUIT" else [])}

    def stop(number: int, _: object) -> None:
        if number in cold:
            loop.stop_within(grace)
        elif not (loop.is_stopping and number == signal.SIGTERM and conf.is_celery):
            loop.stop()
        how = "Cold" if number in cold else "Warm"
        relay.tell(signals.worker_shutting_down, sig=signal.Signals(number).name, how=how, exitcode=0)

    previous = {each: signal.signal(each, stop) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)}
    # The signal may reach any thread, and the main one may be asleep.
    previous_descriptor = signal.set_wakeup_fd(loop.waker.write_end, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        for number, handler in previous.items():
            signal.signal(number, handler)
