"""`chervil beat`."""

from __future__ import annotations

import signal
import threading

import click

from chervil.cli.monitoring import monitoring_options
from chervil.cli.target import Target
from chervil.cli.worker import LOG_LEVELS


@click.command()
@click.option("-l", "--loglevel", type=LOG_LEVELS, default="WARNING", show_default=True)
@click.option(
    "-s", "--schedule", metavar="FILE", help="Celery's state file. Unused: the store has the state."
)
@click.option("--max-interval", type=float, help="The most seconds between two calls of a custom is_due.")
@monitoring_options
@click.pass_obj
def beat(
    target: Target,
    /,
    loglevel: str,
    schedule: str | None,
    max_interval: float | None,
    metrics_port: int | None,
    metrics_host: str | None,
) -> None:
    """Fire schedules until stopped. Any number may run at once."""
    from chervil.beat.entries import CodeEntries
    from chervil.beat.scheduler import Scheduler
    from chervil.telemetry.watching import scheduler_port
    from chervil.worker.logs import set_up_logging

    app = target.app_with_tasks()
    set_up_logging(app.conf, loglevel)
    given = {"beat_schedule_filename": schedule, "beat_max_loop_interval": max_interval}
    app.conf.update({setting: value for setting, value in given.items() if value is not None})
    entries, store = CodeEntries(app), app.client.store
    lines = [
        f"  {entry.name}: {entry.task}, {entry.schedule!r}, {entry.zone}" for entry in entries().values()
    ]
    store.check()  # a wrong address or password ends the command, and does not just fill its log
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # On a thread, since the interrupted code may hold the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    scheduler = Scheduler(app, entries)
    if metrics_port is not None:
        lines.append(f"Metrics and probes are at {scheduler_port(scheduler, metrics_port, metrics_host).url}")
    click.echo("\n".join([f"Chervil beat on {store.location}", *lines, "beat ready."]))
    scheduler.run(stop.wait)
