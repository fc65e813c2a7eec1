"""Starts a worker's parts in order, runs it, and takes it apart in reverse."""

from __future__ import annotations

import logging
import selectors
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from chervil import signals
from chervil.client.trimmer import Trimmer
from chervil.exceptions import ImproperlyConfigured
from chervil.store.protocol import Store
from chervil.telemetry.watching import metered, worker_port
from chervil.threads import Bell
from chervil.worker.banner import banner
from chervil.worker.beat import EmbeddedBeat, Lookout
from chervil.worker.catalog import Catalog
from chervil.worker.child import ChildProgram
from chervil.worker.config import Flags, WorkerConfig, configure
from chervil.worker.crew import Crew
from chervil.worker.dealer import Dealer
from chervil.worker.feed import Feed
from chervil.worker.keeper import open_keeper
from chervil.worker.logs import set_up_logging
from chervil.worker.nursery import Nursery
from chervil.worker.supervisor import Supervisor
from chervil.worker.upkeep import Upkeep, describe_this_process, describer, publish_task_limits
from chervil.worker.verdicts import Verdicts

if TYPE_CHECKING:
    from chervil.app import Chervil

log = logging.getLogger("chervil.worker")


def run_worker(app: Chervil, app_name: str, flags: Flags) -> None:
    """`app_name` is how a spawned child finds the app. Returns when the worker has stopped."""
    set_up_logging(app.conf, flags.loglevel)
    app.import_tasks()
    app.finalize()
    config, catalog, verdicts = configure(app, flags), Catalog(app), Verdicts(app)
    store = app.client.store
    _check(store, config)
    print(banner(app, config, store.location), flush=True)
    publish_task_limits(store, catalog.limits)
    signals.worker_init.send(config)
    store.close()  # so that children inherit no connection
    with ExitStack() as stack:
        program = ChildProgram(app, app_name, config, catalog)
        nursery = stack.enter_context(closing(Nursery(config.start_method, program)))
        beat = EmbeddedBeat(app, app_name, config) if flags.beat else Lookout(app, app_name, config.lease)
        stack.callback(beat.close)
        selector, bell = stack.enter_context(selectors.DefaultSelector()), Bell()
        crew = Crew(config, catalog, verdicts, nursery, selector, bell.ring)
        crew.tend(time.monotonic())  # children start while the rest connects
        trimmer = stack.enter_context(closing(Trimmer(store)))
        keeper = open_keeper(app, config.lease, bell.ring)
        feed = stack.enter_context(closing(Feed(store, keeper, config.queues, selector, bell.ring)))
        feed.on_claimed.append(trimmer.claimed)
        feed.on_settled.append(trimmer.settled)
        info = describe_this_process(config.name, config.queues, sum(config.slots))
        meter = metered(app, config.queues, feed)
        upkeep = Upkeep(store, config.lease, describer(info, feed), meter)
        stack.callback(lambda: upkeep.close(feed.is_up))
        dealer = Dealer(crew, catalog, verdicts, has_threads=config.pool == "threads")
        supervisor = Supervisor(config, catalog, crew, dealer, [feed], selector, bell)
        if flags.metrics_port is not None:
            address = flags.metrics_port, flags.metrics_host
            server = stack.enter_context(worker_port(app, *address, meter, [feed], supervisor.is_serving))
            print(f"Metrics and probes are at {server.url}", flush=True)
        stack.enter_context(_stopped_by_signals(supervisor, bell))
        supervisor.run(on_ready=lambda: _say_ready(config))
    signals.worker_shutdown.send(config)


def _check(store: Store, config: WorkerConfig) -> None:
    if ":memory:" in store.location:
        raise ImproperlyConfigured("An in-memory store belongs to one process. Give the worker a file.")
    for risk in store.check():
        if risk.is_fatal and not config.accept_store_risks:
            raise ImproperlyConfigured(f"{risk.message} To run anyway, pass --accept-store-risks.")
        log.warning(risk.message)


def _say_ready(config: WorkerConfig) -> None:
    print(f"{config.name} ready.", flush=True)
    signals.worker_ready.send(config)


@contextmanager
def _stopped_by_signals(supervisor: Supervisor, bell: Bell) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {
        each: signal.signal(each, lambda *_: supervisor.stop()) for each in (signal.SIGINT, signal.SIGTERM)
    }
    # The signal may reach any thread, and the main one may be asleep.
    previous_descriptor = signal.set_wakeup_fd(bell.ringer, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        for number, handler in previous.items():
            signal.signal(number, handler)
