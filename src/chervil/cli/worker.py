"""`chervil worker`."""

from __future__ import annotations

from typing import Any

import click

from chervil.cli.monitoring import monitoring_options
from chervil.cli.target import Target
from chervil.worker.config import POOLS, START_METHODS, Flags

LOG_LEVELS = click.Choice(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL", "FATAL"], case_sensitive=False)
_COUNT = click.IntRange(min=1)


@click.command()
@click.option(
    "-Q", "--queues", metavar="A,B", help="Queues to serve. Default: the default one and task_queues."
)
@click.option("-c", "--concurrency", type=_COUNT, help="The most jobs at once, sync or async.")
@click.option("--processes", type=_COUNT, help="The number of children. Default: one a core.")
@click.option("-P", "--pool", type=click.Choice(POOLS), help="How children run sync tasks. Default: prefork.")
@click.option("-n", "--hostname", help="The worker's name. %h stands for the host.")
@click.option("-l", "--loglevel", type=LOG_LEVELS, default="WARNING", show_default=True)
@click.option("-B", "--beat", is_flag=True, help="Fire schedules too. Any number of workers may.")
@click.option("--burst", is_flag=True, help="Stop when no job can be run right now.")
@click.option(
    "--shutdown-timeout", type=click.FloatRange(min=0), help="Seconds for running jobs after SIGTERM."
)
@click.option("--start-method", type=click.Choice(START_METHODS), help="Default: fork on Linux, else spawn.")
@click.option("--max-tasks-per-child", type=_COUNT, help="Replace a child after this many jobs.")
@click.option("--accept-store-risks", is_flag=True, help="Start even if the store's settings can lose jobs.")
@monitoring_options
@click.pass_obj
def worker(target: Target, /, queues: str | None, **flags: Any) -> None:
    """Run jobs until stopped."""
    from chervil.worker.launch import run_worker

    app = target.app_with_tasks()
    names = [name.strip() for name in (queues or "").split(",") if name.strip()]
    run_worker(app, target.app_name or app.module, Flags(queues=names, **flags))
