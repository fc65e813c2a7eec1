"""Starts a worker's parts in order, runs it, and takes it apart in reverse."""

from __future__ import annotations

import logging
import os
import resource
import selectors
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from chervil import signals
from chervil.app.failure_signals import Node
from chervil.app.outcomes import Outcomes
from chervil.client.retention import Trimmer
from chervil.client.routes import queue_name
from chervil.client.worker_registry import note_served
from chervil.exceptions import ImproperlyConfigured
from chervil.store import has_server, is_in_memory
from chervil.store.protocol import Store
from chervil.telemetry.monitor import metered, worker_port
from chervil.utils.threads import Waker
from chervil.worker.beat import EmbeddedBeat, Lookout
from chervil.worker.catalog import Catalog
from chervil.worker.channel import DESCRIPTORS_PER_CHILD
from chervil.worker.config import Flags, WorkerConfig, configure, node_name
from chervil.worker.control import WorkerContext, open_control
from chervil.worker.dispatcher import Dispatcher
from chervil.worker.executors.child import ChildProgram
from chervil.worker.fetcher import Fetcher
from chervil.worker.forkserver import ForkServer
from chervil.worker.lease_renewer import LeaseRenewer, open_renewer
from chervil.worker.logs import set_up_logging
from chervil.worker.maintenance import Maintenance, describe_this_process, describer
from chervil.worker.pool import Pool, sizing_chores
from chervil.worker.registration import Registration
from chervil.worker.signal_relay import SignalRelay
from chervil.worker.supervisor import Supervisor, stopped_by_signals

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.broker.broker import Broker


def prepare(app: Chervil, flags: Flags) -> WorkerConfig:
    if flags.accept_store_risks:  # for the jobs that its tasks send, too
        app.conf.override({"store_accept_risks": True})
        app.close()
    app.import_tasks()
    app.finalize()
    name = node_name(flags.hostname)
    signals.celeryd_init.send_or_raise(
        name, instance=Node(app, name, os.getpid()), conf=app.conf, options=asdict(flags)
    )
    config = configure(app, flags)
    if not config.is_green:
        signals.worker_init.send_or_raise(config.node(app))
    set_up_logging(app.conf, flags.loglevel)
    signals.celeryd_after_setup.send_or_raise(name, instance=config.node(app), conf=app.conf)
    return configure(app, flags)  # again, since receivers may have changed settings or added tasks


_NO_TASKS = "none: import the modules that define them, or list them in include="


def banner(app: Chervil, config: WorkerConfig) -> str:
    client, broker = app.client, app.client.broker
    rows = {
        "store": [] if client.sends_messages else [client.store.location],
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
        at_once += "; to stop one, the child is killed, and its other jobs run again"
    elif config.is_green:
        at_once += "; to stop one that never yields, the child is killed; `async def` tasks fail here"
    elif config.autoscale:
        return (
            f"{config.pool}, {children} to {config.autoscale} children ({config.start_method}), one job each"
        )
    elif slots > children:
        has_sync = any(not task.is_async for task in app.tasks.values())
        at_once = f"up to {slots} coroutines at once" + (", or one sync task a child" if has_sync else "")
    noun = "child" if children == 1 else "children"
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


log = logging.getLogger("chervil.worker")

_OWN_DESCRIPTORS = 48  # the supervisor's, apart from its children's pipes


def run_worker(app: Chervil, app_name: str, flags: Flags) -> None:
    """`app_name` is how a spawned child finds the app. Returns when the worker has stopped."""
    config = prepare(app, flags)
    _allow_open_files(config.autoscale or len(config.slots))
    node, catalog, verdicts = config.node(app), Catalog(app, config.is_green), Outcomes(app)
    has_store = app.client.keeps_records
    info = describe_this_process(config.name, config.queues, sum(config.slots))
    with ExitStack() as stack:
        registration = None
        if has_store:
            _check(store := app.client.store, config)
            registration = Registration(app, info, config.lease, catalog.limits, list(app.handlers))
            stack.enter_context(registration)
            note_served(store)
        else:
            _refuse_what_needs_records(app, catalog)
        print(banner(app, config), flush=True)
        if flags.purge:
            print(f"Purged jobs: {app.control.purge(config.queues)}.", flush=True)
        signals.worker_before_create_process.send_or_raise(node)
        app.client.disconnect()  # so that children inherit no connection
        program = ChildProgram(app, app_name, config, catalog)
        forkserver = stack.enter_context(closing(ForkServer(config.start_method, program)))
        signal_relay = stack.enter_context(closing(SignalRelay(node, app_name, config)))
        verdicts.on_mishap = signal_relay.tell_mishap
        beat = stack.enter_context(closing(EmbeddedBeat(app, app_name, config))) if flags.beat else None
        if has_store and not beat:
            stack.callback(Lookout(app, app_name, config.lease).close)
        signal_relay.start()
        selector, waker = stack.enter_context(selectors.DefaultSelector()), Waker()
        crew = Pool(config, catalog, verdicts, forkserver, selector, waker.ring)
        crew.tend(time.monotonic())  # children start while the rest connects
        fetchers = [stack.enter_context(_store_fetcher(app, config, selector, waker))] if has_store else []
        if broker := app.client.broker:
            fetchers.append(stack.enter_context(_broker_fetcher(broker, config, catalog, selector, waker)))
        meter = metered(app, config.queues, *fetchers)
        if registration:
            stack.enter_context(registration.guarding(fetchers[0]))
        dispatcher = Dispatcher(crew, catalog, verdicts, config.has_threads)
        supervisor = Supervisor(config, catalog, crew, dispatcher, fetchers, selector, waker)
        if flags.metrics_port is not None:
            address = flags.metrics_port, flags.metrics_host
            checks = supervisor.is_serving, partial(_failed_start, crew, beat)
            server = stack.enter_context(worker_port(app, *address, meter, fetchers, *checks))
            print(f"Metrics and probes are at {server.url}", flush=True)
        supervisor.chores += sizing_chores(crew, config)
        stack.enter_context(stopped_by_signals(supervisor, waker, signal_relay, app.conf))
        parts = WorkerContext(
            app, config, catalog, verdicts, crew, fetchers, meter, supervisor, info, registration
        )
        stack.enter_context(open_control(parts, selector))
        # After the desk, or its first announcement could replace the one that says that we take commands.
        if has_store:
            maintenance = Maintenance(store, config.lease, describer(info, fetchers[0]), meter)
            stack.callback(lambda: maintenance.close(fetchers[0].is_up))
            maintenance.attach(fetchers[0])
            if config.burst:
                fetchers[0].has_lapsed = store.has_lapsed
        supervisor.run(on_ready=lambda: _say_ready(config, supervisor, signal_relay))
    if not signal_relay.tells_shutdown:
        signals.worker_shutdown.send(node)


@contextmanager
def _store_fetcher(
    app: Chervil, config: WorkerConfig, selector: selectors.BaseSelector, waker: Waker
) -> Iterator[Fetcher]:
    store = app.client.store
    with ExitStack() as stack:
        trimmer = stack.enter_context(closing(Trimmer(store)))
        renewer = open_renewer(app, config.lease, waker.ring)
        seal_error = app.client.statuses.seal_error
        fetcher = Fetcher(store, renewer, config.queues, selector, waker.ring, has_server(store), seal_error)
        stack.callback(fetcher.close)
        fetcher.on_claimed.append(trimmer.claimed)
        fetcher.on_settled.append(trimmer.settled)
        yield fetcher


def _broker_fetcher(
    broker: Broker, config: WorkerConfig, catalog: Catalog, selector: selectors.BaseSelector, waker: Waker
) -> closing[Fetcher]:
    from chervil.broker.source import BrokerSource

    if (risk := broker.transport.loss_risk()) and not config.accept_store_risks:
        raise ImproperlyConfigured(f"{risk} To run anyway, pass --accept-store-risks.")
    rates = {name: limits.rate for name, limits in catalog.limits.items() if limits and limits.rate}
    source = BrokerSource(broker, config.queues, config.lease, rates, config.burst)
    renewer = LeaseRenewer(source, config.lease, waker.ring)
    fetcher = Fetcher(source, renewer, config.queues, selector, waker.ring)
    if config.burst:
        fetcher.has_lapsed = source.has_lapsed
    return closing(fetcher)


def _allow_open_files(children: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _OWN_DESCRIPTORS + DESCRIPTORS_PER_CHILD * children
    if needed > hard:
        raise ImproperlyConfigured(
            f"{children} children need {needed} open files, and the limit is {hard}. "
            "Raise it (ulimit -n), lower -c, or use -P threads."
        )
    # Twice over, since a child that is leaving overlaps with its successor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 2 * needed), hard), hard))


def _refuse_what_needs_records(app: Chervil, catalog: Catalog) -> None:
    limited = (name for name, limits in catalog.limits.items() if limits and limits.concurrency)
    needs = [f"concurrency_limit of {name}" for name in limited]
    needs += [f"The handler of the queue {queue!r}" for queue in app.handlers]
    if needs:
        raise ImproperlyConfigured(f"{needs[0]} needs job records, and a broker keeps none. Pass store=.")


def _check(store: Store, config: WorkerConfig) -> None:
    if is_in_memory(store):
        raise ImproperlyConfigured("An in-memory store belongs to one process. Give the worker a file.")
    for risk in store.check():
        if risk.is_fatal and not config.accept_store_risks:
            raise ImproperlyConfigured(f"{risk.message} To run anyway, pass --accept-store-risks.")
        log.warning(risk.message)


def _failed_start(crew: Pool, beat: EmbeddedBeat | None) -> str | None:
    if crew.cannot_start:
        return "The worker's children fail to start. See its log."
    if beat and beat.cannot_start:
        return "The worker's scheduler fails to start. See its log."
    return None


def _say_ready(config: WorkerConfig, supervisor: Supervisor, signal_relay: SignalRelay) -> None:
    print(f"{config.name} ready.", flush=True)
    signal_relay.tell(signals.worker_ready)
    if signal_relay.is_beating:
        supervisor.chores.append(signal_relay.beat)
