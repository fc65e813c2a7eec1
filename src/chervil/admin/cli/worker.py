"""`chervil worker`."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import click

from chervil.admin.cli.daemon import (
    Daemon,
    daemon_options,
    is_reloaded,
    monitoring_options,
    run_reloading,
    unneeded,
)
from chervil.admin.cli.options import Target, split_names
from chervil.worker.config import POOL_ALIASES, POOLS, START_METHODS, Flags, node_name

LOG_LEVELS = click.Choice(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL", "FATAL"], case_sensitive=False)
_COUNT = click.IntRange(min=1)
_SECONDS = click.FloatRange(min=0)
_SETTINGS = (
    "task_time_limit",
    "task_soft_time_limit",
    "worker_send_task_events",
    "beat_schedule_filename",
    "beat_scheduler",
)


def _bounds(context: click.Context, option: click.Parameter, given: str | None) -> tuple[int, int] | None:
    if given is None:
        return None
    if found := re.fullmatch(r"([1-9]\d*)(?:, ?(\d+))?", given):
        first, second = int(found[1]), int(found[2] or 0)
        return max(first, second), min(first, second)
    raise click.BadParameter("Give the most children and the least, as in 10,2.")


_list_option = partial(
    click.option, multiple=True, callback=lambda _, __, given: split_names(*given), metavar="A,B"
)


@click.command()
@_list_option("-Q", "--queues", help="Queues to serve. Default: the default one and task_queues.")
@_list_option("-X", "--exclude-queues", help="Queues not to serve.")
@_list_option("-I", "--include", help="More modules to import.")
@click.option("-c", "--concurrency", type=click.IntRange(min=0), help="The most jobs at once, sync or async.")
@click.option("--processes", type=_COUNT, help="The number of children. Default: one a core.")
@click.option(
    "-P",
    "--pool",
    type=click.Choice([*POOLS, *POOL_ALIASES]),
    help="How children run sync tasks. Default: prefork.",
)
@click.option("-n", "--hostname", help="The worker's name. %h stands for the host.")
@click.option("-l", "--loglevel", type=LOG_LEVELS, default="WARNING", show_default=True)
@click.option("-B", "--beat", is_flag=True, help="Fire schedules too. Any number of workers may.")
@click.option("--burst", is_flag=True, help="Stop when no job can be run right now.")
@click.option("--shutdown-timeout", type=_SECONDS, help="Seconds for running jobs after SIGTERM.")
@click.option(
    "--start-method",
    "--pool-start-method",
    "start_method",
    type=click.Choice(START_METHODS),
    help="Default: fork on Linux, else spawn.",
)
@click.option("--max-tasks-per-child", type=_COUNT, help="Replace a child after this many jobs.")
@click.option("--accept-store-risks", is_flag=True, help="Start even if the store's settings can lose jobs.")
@click.option(
    "--max-memory-per-child", type=_COUNT, metavar="KIB", help="Replace a child that is this large."
)
@click.option("--autoscale", metavar="MAX,MIN", callback=_bounds, help="Vary the children with the load.")
@click.option("--time-limit", "task_time_limit", type=_SECONDS, help="For tasks that set none.")
@click.option("--soft-time-limit", "task_soft_time_limit", type=_SECONDS, help="For tasks that set none.")
@click.option("--purge", "--discard", "purge", is_flag=True, help="First remove the queues' waiting jobs.")
@click.option("--reload", is_flag=True, help="Restart when a Python file in this folder changes.")
@click.option(
    "-E",
    "--task-events",
    "--events",
    "worker_send_task_events",
    is_flag=True,
    default=None,
    help="Send task events to the broker, for Flower.",
)
@click.option(
    "--heartbeat-interval", type=_SECONDS, help="Seconds between heartbeats, as signals and events."
)
@click.option("--without-heartbeat", is_flag=True, help="Send none.")
@click.option("--without-mingle", is_flag=True, help="Do not ask other workers what has been revoked.")
@unneeded("--without-gossip", "--disable-prefetch", is_flag=True)
@unneeded("--prefetch-multiplier")
@unneeded("-O", "--optimization")
@unneeded("-S", "--statedb")
@click.option("-s", "--schedule", "--schedule-filename", "beat_schedule_filename", hidden=True)
@click.option("--scheduler", "beat_scheduler", metavar="CLASS", help="With -B, as for beat.")
@daemon_options
@monitoring_options
@click.pass_obj
def worker(target: Target, /, include: list[str], reload: bool, **flags: Any) -> None:
    """Run jobs until stopped."""
    if reload and not is_reloaded():
        return run_reloading(target.started_in)
    from chervil.worker.launch import run_worker

    daemon, name = Daemon.taken_from(flags), node_name(flags["hostname"])
    daemon.drop_privileges()
    target.settings |= {setting: flags.pop(setting) for setting in _SETTINGS}
    target.settings["worker_log_file"] = daemon.log_file(name)
    app = target.app_with_tasks(include)
    with daemon.running(name):
        return run_worker(app, target.app_name or app.module, Flags(**flags))
