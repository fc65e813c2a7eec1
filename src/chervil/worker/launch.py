"""Starts a worker's parts in order, runs it, and takes it apart in reverse."""

from __future__ import annotations

import logging
import resource
import selectors
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from chervil import signals
from chervil.client.roster import note_served
from chervil.client.trimmer import Trimmer
from chervil.common.threads import Bell
from chervil.exceptions import ImproperlyConfigured
from chervil.store import has_server, is_in_memory
from chervil.store.protocol import Store
from chervil.telemetry.watching import metered, worker_port
from chervil.worker.banner import banner
from chervil.worker.catalog import Catalog
from chervil.worker.channel import DESCRIPTORS_PER_CHILD
from chervil.worker.child.serving import ChildProgram
from chervil.worker.config import Flags, WorkerConfig
from chervil.worker.leasing.feed import Feed
from chervil.worker.leasing.keeper import LeaseKeeper, open_keeper
from chervil.worker.leasing.upkeep import Upkeep, describe_this_process, describer
from chervil.worker.preparing import prepare
from chervil.worker.registration import Registration
from chervil.worker.remote import Parts, open_desk
from chervil.worker.supervising.beat import EmbeddedBeat, Lookout
from chervil.worker.supervising.crew import Crew
from chervil.worker.supervising.dealer import Dealer
from chervil.worker.supervising.herald import Herald
from chervil.worker.supervising.nursery import Nursery
from chervil.worker.supervising.sizing import sizing_chores
from chervil.worker.supervising.stopping import stopped_by_signals
from chervil.worker.supervising.supervisor import Supervisor
from chervil.worker.verdicts import Verdicts

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.broker.hub import Broker

log = logging.getLogger("chervil.worker")

_OWN_DESCRIPTORS = 48  # the supervisor's, apart from its children's pipes


def run_worker(app: Chervil, app_name: str, flags: Flags) -> None:
    """`app_name` is how a spawned child finds the app. Returns when the worker has stopped."""
    config = prepare(app, flags)
    _allow_open_files(config.autoscale or len(config.slots))
    node, catalog, verdicts = config.node(app), Catalog(app, config.is_green), Verdicts(app)
    store, has_store = app.client.store, not app.client.sends_messages
    info = describe_this_process(config.name, config.queues, sum(config.slots))
    with ExitStack() as stack:
        registration = None
        if has_store:
            _check(store, config)
            registration = Registration(app, info, config.lease, catalog.limits, list(app.handlers))
            stack.enter_context(registration)
            note_served(store)
        else:
            _refuse_what_needs_records(app, catalog)
        print(banner(app, config), flush=True)
        if flags.purge:
            print(f"Purged jobs: {app.control.purge(config.queues)}.", flush=True)
        signals.worker_before_create_process.send_or_raise(node)
        store.close()  # so that children inherit no connection
        program = ChildProgram(app, app_name, config, catalog)
        nursery = stack.enter_context(closing(Nursery(config.start_method, program)))
        herald = stack.enter_context(closing(Herald(node, app_name, config)))
        verdicts.on_mishap = herald.tell_mishap
        beat = stack.enter_context(closing(EmbeddedBeat(app, app_name, config))) if flags.beat else None
        if has_store and not beat:
            stack.callback(Lookout(app, app_name, config.lease).close)
        herald.start()
        selector, bell = stack.enter_context(selectors.DefaultSelector()), Bell()
        crew = Crew(config, catalog, verdicts, nursery, selector, bell.ring)
        crew.tend(time.monotonic())  # children start while the rest connects
        feeds = [stack.enter_context(_store_feed(app, config, selector, bell))] if has_store else []
        if broker := app.client.broker:
            feeds.append(stack.enter_context(_broker_feed(broker, config, catalog, selector, bell)))
        meter = metered(app, config.queues, *feeds)
        if registration:
            stack.enter_context(registration.guarding(feeds[0]))
        dealer = Dealer(crew, catalog, verdicts, config.has_threads)
        supervisor = Supervisor(config, catalog, crew, dealer, feeds, selector, bell)
        if flags.metrics_port is not None:
            address = flags.metrics_port, flags.metrics_host
            checks = supervisor.is_serving, partial(_failed_start, crew, beat)
            server = stack.enter_context(worker_port(app, *address, meter, feeds, *checks))
            print(f"Metrics and probes are at {server.url}", flush=True)
        supervisor.chores += sizing_chores(crew, config)
        stack.enter_context(stopped_by_signals(supervisor, bell, herald, app.conf))
        parts = Parts(app, config, catalog, verdicts, crew, feeds, meter, supervisor, info, registration)
        stack.enter_context(open_desk(parts, selector))
        # After the desk, or its first announcement could replace the one that says that we take commands.
        if has_store:
            upkeep = Upkeep(store, config.lease, describer(info, feeds[0]), meter)
            stack.callback(lambda: upkeep.close(feeds[0].is_up))
            upkeep.attach(feeds[0])
            if config.burst:
                feeds[0].has_lapsed = store.has_lapsed
        supervisor.run(on_ready=lambda: _say_ready(config, supervisor, herald))
    if not herald.tells_shutdown:
        signals.worker_shutdown.send(node)


@contextmanager
def _store_feed(
    app: Chervil, config: WorkerConfig, selector: selectors.BaseSelector, bell: Bell
) -> Iterator[Feed]:
    store = app.client.store
    with ExitStack() as stack:
        trimmer = stack.enter_context(closing(Trimmer(store)))
        keeper = open_keeper(app, config.lease, bell.ring)
        seal_error = app.client.statuses.seal_error
        feed = Feed(store, keeper, config.queues, selector, bell.ring, has_server(store), seal_error)
        stack.callback(feed.close)
        feed.on_claimed.append(trimmer.claimed)
        feed.on_settled.append(trimmer.settled)
        yield feed


def _broker_feed(
    broker: Broker, config: WorkerConfig, catalog: Catalog, selector: selectors.BaseSelector, bell: Bell
) -> closing[Feed]:
    from chervil.broker.source import BrokerSource

    if (risk := broker.transport.loss_risk()) and not config.accept_store_risks:
        raise ImproperlyConfigured(f"{risk} To run anyway, pass --accept-store-risks.")
    rates = {name: limits.rate for name, limits in catalog.limits.items() if limits and limits.rate}
    source = BrokerSource(broker, config.queues, config.lease, rates, config.burst)
    keeper = LeaseKeeper(source, config.lease, bell.ring)
    feed = Feed(source, keeper, config.queues, selector, bell.ring)
    if config.burst:
        feed.has_lapsed = source.has_lapsed
    return closing(feed)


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


def _failed_start(crew: Crew, beat: EmbeddedBeat | None) -> str | None:
    if crew.cannot_start:
        return "The worker's children fail to start. See its log."
    if beat and beat.cannot_start:
        return "The worker's scheduler fails to start. See its log."
    return None


def _say_ready(config: WorkerConfig, supervisor: Supervisor, herald: Herald) -> None:
    print(f"{config.name} ready.", flush=True)
    herald.tell(signals.worker_ready)
    if herald.is_beating:
        supervisor.chores.append(herald.beat)
