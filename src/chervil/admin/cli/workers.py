"""The commands for workers, for the tasks that they have run, and for a running job's stack."""

from __future__ import annotations

import time
from collections.abc import Iterable

import click
from rich.console import Group
from rich.table import Table

from chervil import operations
from chervil.admin.cli import output
from chervil.admin.cli.options import AppSource, confirm, json_option, queue_option, yes_option
from chervil.app import Chervil
from chervil.client.worker_registry import WorkerInfo
from chervil.operations.fleet import (
    Order,
    WorkerDetail,
    describe_worker,
    job_stack,
    no_such_worker,
    order_worker,
)
from chervil.operations.jobs import no_such_job
from chervil.operations.tasks import ORDERS, TaskSummary, task_summaries
from chervil.utils.units import counted, duration, relative

_name_argument = click.argument("name", metavar="WORKER")


@click.command()
@click.argument("name", metavar="[WORKER]", required=False)
@json_option
@click.pass_obj
def workers(source: AppSource, /, name: str | None, as_json: bool) -> None:
    """List the live workers, or the jobs that one of them is running."""
    app = source.app_for_operating()
    found = operations.workers(app) if name is None else _find(app, name)
    if as_json:
        output.print_json(found)
    elif isinstance(found, list):
        output.show(table_of(found), "No worker is running.")
    else:
        output.show(table_of([found.worker]), "")
        click.echo()
        rows = [
            (job.id, job.name, job.queue, job.attempt, str(job.pid), relative(job.since))
            for job in found.running
        ]
        running = output.table(["id", "~name", "queue", ">attempt", ">pid", ">started"], rows)
        output.show(running, "It lists no running job.")


def table_of(listed: Iterable[WorkerInfo]) -> Table:
    def row(each: WorkerInfo) -> list[object]:
        return [
            each.id,
            output.cell(each.status, "" if each.status in ("idle", "busy") else "yellow"),
            ", ".join(each.queues or each.quiet_queues or ()),
            each.concurrency,
            each.active,
            each.processed,
            duration(max(time.time() - each.started_at, 0.0)),
            each.seen_at and relative(each.seen_at),
        ]

    headings = ["+worker", "status", "~queues", ">slots", ">holding", ">processed", ">up", ">seen"]
    return output.table(headings, map(row, listed))


@click.command()
@_name_argument
@click.option("--undo", is_flag=True, help="Have it take jobs again.")
@click.pass_obj
def quiet(source: AppSource, /, name: str, undo: bool) -> None:
    """Have a worker finish its running jobs and take no more, but stay up."""
    app = source.app_for_operating()
    output.say(order_worker(app, _find(app, name).worker, Order.UNQUIET if undo else Order.QUIET))


@click.command()
@_name_argument
@yes_option
@click.pass_obj
def stop(source: AppSource, /, name: str, yes: bool) -> None:
    """Have a worker finish its running jobs and exit."""
    app = source.app_for_operating()
    worker = _find(app, name).worker
    if not yes:
        confirm(f"Stop {worker.id!r}, which holds {counted(worker.active, 'job')}?")
    output.say(order_worker(app, worker, Order.STOP))


def _find(app: Chervil, name: str) -> WorkerDetail:
    if (found := describe_worker(app, name)) is None:
        raise click.ClickException(no_such_worker(name))
    return found


@click.command()
@click.argument("job_id", metavar="ID")
@json_option
@click.pass_obj
def stack(source: AppSource, /, job_id: str, as_json: bool) -> None:
    """Show where a running job is in its code."""
    app = source.app_for_operating()
    if (job := app.job(job_id)) is None:
        raise click.ClickException(no_such_job(job_id))
    found = job_stack(app, job.record)
    if as_json:
        return output.print_json(found)
    parts = [output.cell(f"{found.worker.name}: {found.summary}", "bold"), output.paragraph(found.found.text)]
    if found.blocking_text:
        parts += (
            output.paragraph("\nWhat blocks the loop", "bold"),
            output.paragraph(found.blocking_text, "red"),
        )
    return output.print_trimmed(Group(*parts))


@click.command()
@queue_option
@click.option("--minutes", type=click.IntRange(1, 1_440), default=15, show_default=True, help="How far back.")
@click.option("--order", type=click.Choice(ORDERS), default="failed", show_default=True)
@json_option
@click.pass_obj
def tasks(source: AppSource, /, queue: str | None, minutes: int, order: str, as_json: bool) -> None:
    """Show each task's rate, failures, and wait and run times."""
    found = task_summaries(source.app_for_operating(), 60 * minutes, queue, order)
    if as_json:
        return output.print_json(found)

    def row(task: TaskSummary) -> list[object]:
        times = (task.wait_median, task.wait_p95, task.run_median, task.run_p95)
        counts = task.completed, output.cell(task.failed, "red"), task.retried
        return [
            task.name or "(other names)",
            task.pace,
            *counts,
            *(each and duration(each) for each in times),
        ]

    headings = ["+task", ">rate", ">done", ">failed", ">retried", ">wait", ">95%", ">run", ">95%"]
    return output.show(output.table(headings, map(row, found.tasks)), "No job has run in that time.")
