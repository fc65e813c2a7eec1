"""The commands that only read. None of them creates a store."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import click
from rich.console import Group
from rich.live import Live

from chervil import operations
from chervil.admin.cli import output, workers
from chervil.admin.cli.options import AppSource, filter_options, json_option, queue_option
from chervil.app import Chervil
from chervil.exceptions import StoreUnavailable
from chervil.operations.history import history
from chervil.operations.jobs import no_such_job
from chervil.operations.overview import check_queue, no_schedules
from chervil.store.records import MAX_BATCH_JOBS

_TOP_SECONDS = 600


@click.command()
@queue_option
@click.option("--exact", is_flag=True, help="Count to the end, however large the store is.")
@json_option
@click.pass_obj
def queues(source: AppSource, /, queue: str | None, exact: bool, as_json: bool) -> None:
    """Count each queue's jobs by state."""
    check_queue(app := source.app_for_operating(), queue)
    found = operations.queue_summaries(app, queue, exact or as_json)
    _print(found, as_json, output.queues, "No queue has a job, a limit or a worker.")


@click.command()
@json_option
@click.pass_obj
def limits(source: AppSource, /, as_json: bool) -> None:
    """List the named limits, and those of queues, group keys and tasks."""
    _print(operations.list_limits(source.app_for_operating()), as_json, output.limits, "No limit is set.")


@click.command()
@filter_options
@click.option(
    "-n", "--limit", type=click.IntRange(0), default=50, show_default=True, help="0 lists them all."
)
@json_option
@click.pass_obj
def jobs(source: AppSource, /, limit: int, as_json: bool, **wanted: Any) -> None:
    """List the jobs that match."""
    check_queue(app := source.app_for_operating(), wanted["queue"])
    matches = _search(app, operations.Filter(**wanted), limit + 1 if limit else None)
    listed = islice(matches, limit or None)
    if as_json:
        output.print_json_array(listed)
    else:
        output.show(output.jobs(islice(listed, MAX_BATCH_JOBS)), "No job matches.")
        # A table at a time, so that any number fits in memory.
        while (more := output.jobs(islice(listed, MAX_BATCH_JOBS))).row_count:
            more.show_header = False
            output.show(more, "")
    if next(matches, None):
        click.echo(f"These are the first {limit:,}. For more, raise --limit.", err=True)


def _search(app: Chervil, wanted: operations.Filter, most: int | None) -> Iterator[operations.JobSummary]:
    cursor, size = None, min(most or MAX_BATCH_JOBS, MAX_BATCH_JOBS)
    while True:
        found = operations.search(app, wanted, size, cursor)
        yield from found.jobs
        if (cursor := found.cursor) is None:
            return


@click.command()
@click.argument("job_id", metavar="ID")
@json_option
@click.pass_obj
def job(source: AppSource, /, job_id: str, as_json: bool) -> None:
    """Show one job, and why it is not running."""
    if (detail := operations.describe_job(source.app_for_operating(), job_id)) is None:
        raise click.ClickException(no_such_job(job_id))
    if as_json:
        output.print_json(detail)
    else:
        output.print_trimmed(output.job(detail))


@click.command()
@queue_option
@json_option
@click.pass_obj
def dead(source: AppSource, /, queue: str | None, as_json: bool) -> None:
    """Group dead letters by their error."""
    with output.progress_bar("Counting"):
        found = operations.dead_letters(source.app_for_operating(), queue, math.inf)
    _print(found.groups, as_json, output.dead_letters, "There are no dead letters.")
    if rest := found.read - sum(group.count for group in found.groups):
        click.echo(f"Rarer errors ended {rest:,} more.", err=True)
    if found.groups and not as_json:
        click.echo("To run an error group again: chervil retry --error-group ID", err=True)


@click.command()
@json_option
@click.pass_obj
def schedules(source: AppSource, /, as_json: bool) -> None:
    """List schedules, with their next and last ticks."""
    app = source.app_for_operating()
    _print(operations.schedules(app), as_json, output.schedules, no_schedules(app))


def _print(found: list[Any], as_json: bool, view: Any, when_empty: str) -> None:
    if as_json:
        output.print_json(found)
    else:
        output.show(view(found), when_empty)


@click.command()
@queue_option
@click.option(
    "--interval", type=click.FloatRange(0.1, 3_600), default=1.0, show_default=True, help="In seconds."
)
@click.option("--once", is_flag=True, help="Print one view and stop, as it does without a terminal.")
@json_option
@click.pass_obj
def top(source: AppSource, /, queue: str | None, interval: float, once: bool, as_json: bool) -> None:
    """Watch throughput, queues and workers, live."""
    check_queue(app := source.app_for_operating(), queue)

    def look() -> dict[str, Any]:
        return {
            "history": history(app, _TOP_SECONDS, queue),
            "queues": operations.queue_summaries(app, queue),
            "workers": [each for each in operations.workers(app) if queue in (None, *each.queues)],
        }

    def view() -> Group:
        seen, title = look(), output.cell(f"{app.client.store.location}  {time.strftime('%T')}", "bold")
        parts = (
            output.throughput(seen["history"]),
            output.queues(seen["queues"]),
            workers.table_of(seen["workers"]),
        )
        return Group(title, *(each for part in parts for each in ("", part)))

    if as_json:
        return output.print_json(look())
    if once or not sys.stdout.isatty():
        return output.print_trimmed(view())
    with suppress(KeyboardInterrupt), Live(last := view(), screen=True, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(interval)
            try:
                live.update(last := view())
            except StoreUnavailable as error:
                live.update(Group(output.cell(f"Out of date. {error}", "red"), last))
    return None
