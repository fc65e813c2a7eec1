"""`chervil beat`."""

from __future__ import annotations

import signal
import threading
from typing import Any

import click

from chervil import signals
from chervil.admin.cli.daemon import Daemon, daemon_options, monitoring_options, unneeded
from chervil.admin.cli.options import Target
from chervil.admin.cli.worker import LOG_LEVELS
from chervil.app import Chervil
from chervil.worker.config import node_name


@click.command()
@click.option("-l", "--loglevel", type=LOG_LEVELS, default="WARNING", show_default=True)
@click.option("-s", "--schedule", metavar="FILE", help="With only a broker, state is kept in FILE.sqlite3.")
@click.option("-S", "--scheduler", metavar="CLASS", help="Such as django-celery-beat's, with --as-celery.")
@click.option("--max-interval", type=float, help="The most seconds between two calls of a custom is_due.")
@click.option("-n", "--hostname", help="The name for %n in --logfile and --pidfile.")
@unneeded("--enable-remote-control", "--no-enable-remote-control", is_flag=True)
@daemon_options
@monitoring_options
@click.pass_obj
def beat(
    target: Target, /, schedule: str | None, max_interval: float | None, hostname: str | None, **flags: Any
) -> None:
    """Fire schedules until stopped. On a store, any number may run at once."""
    daemon, name = Daemon.taken_from(flags), node_name(hostname or "beat@%h")
    daemon.drop_privileges()
    target.settings |= {"beat_schedule_filename": schedule, "beat_max_loop_interval": max_interval}
    target.settings["worker_log_file"] = daemon.log_file(name)
    target.settings["beat_scheduler"] = flags.pop("scheduler")
    app = target.app_with_tasks()
    with daemon.running(name):
        _run(app, **flags)


def _run(app: Chervil, loglevel: str, metrics_port: int | None, metrics_host: str | None) -> None:
    from chervil.beat.entries import CodeEntries
    from chervil.beat.host import open_scheduler, scheduler_class
    from chervil.beat.scheduler import state_store
    from chervil.telemetry.monitor import scheduler_port
    from chervil.worker.logs import set_up_logging

    set_up_logging(app.conf, loglevel)
    entries, store = {} if scheduler_class(app) else CodeEntries(app)(), state_store(app)
    lines = [f"  {entry.name}: {entry.task}, {entry.schedule!r}, {entry.zone}" for entry in entries.values()]
    store.check()  # a wrong address or password ends the command, and does not just fill its log
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # On a thread, since the interrupted code may hold the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    scheduler = open_scheduler(app, store)
    signals.beat_init.send_or_raise(scheduler)
    scheduler.refuse_clashes()
    if metrics_port is not None:
        lines.append(f"Metrics and probes are at {scheduler_port(scheduler, metrics_port, metrics_host).url}")
    click.echo("\n".join([f"Chervil beat on {store.location}", *lines, "beat ready."]))
    scheduler.run(stop.wait)
