"""`chervil call`, `result` and `purge`."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import click

from chervil import states
from chervil.cli.options import confirm, split_names, yes_option
from chervil.cli.showing import say
from chervil.cli.target import Target
from chervil.codec import json
from chervil.common import units
from chervil.common.redaction import redact
from chervil.common.wording import counted
from chervil.control import purging
from chervil.exceptions import DecodeError
from chervil.utils.terminal import inert


def _json_of(kind: type, example: str) -> Any:
    def read(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            value = json.loads(text.encode()) if text else kind()
        except (DecodeError, UnicodeError):
            value = None
        if not isinstance(value, kind):
            raise click.BadParameter(f"Give JSON, such as '{example}'.")
        return value

    return read


def _moment(context: click.Context, option: click.Parameter, text: str | None) -> datetime | float | None:
    try:
        if text and option.name == "expires" and text.replace(".", "", 1).isdigit():
            return float(text)
        return datetime.fromisoformat(text) if text else None
    except ValueError:
        raise click.BadParameter("Give a time in ISO 8601, such as 2030-01-31T09:00:00Z.") from None


@click.command()
@click.argument("name")
@click.option("-a", "--args", callback=_json_of(list, "[1, 2]"), metavar="JSON", help="Positional arguments.")
@click.option(
    "-k", "--kwargs", callback=_json_of(dict, '{"x": 1}'), metavar="JSON", help="Keyword arguments."
)
@click.option("--countdown", type=float, help="Seconds to wait before it runs.")
@click.option("--eta", callback=_moment, metavar="TIME", help="When it runs.")
@click.option("--expires", callback=_moment, metavar="TIME|SECONDS", help="When it is too late to run it.")
@click.option("-Q", "--queue")
@click.option("--priority", type=int)
@click.option("--serializer")
@click.option("--exchange")
@click.option("--routing-key")
@click.pass_obj
def call(target: Target, /, name: str, args: list[Any], kwargs: dict[str, Any], **options: Any) -> None:
    """Send a task by its name, and print its id."""
    app = target.app_with_tasks() if target.app_name else target.app_for_operating()
    given = {option: value for option, value in options.items() if value is not None}
    if task := app.tasks.get(name):  # with its own options, and its arguments checked
        try:
            say(task.apply_async(args, kwargs, **given).id)
        except TypeError as error:
            raise click.ClickException(str(error)) from error
    else:
        say(app.send_task(name, args, kwargs, **given).id)


@click.command()
@click.argument("task_id")
@click.option("--traceback", is_flag=True, help="For a failure, print its traceback.")
@click.option("--timeout", type=click.FloatRange(0), help="Seconds to wait. Default: until it ends.")
@click.option("-t", "--task", hidden=True, expose_value=False)  # Celery's tasks may each have a backend
@click.pass_obj
def result(target: Target, /, task_id: str, traceback: bool, timeout: float | None) -> None:
    """Wait for a task, and print its result. Exits with 1 if it did not succeed."""
    app = target.app_for_operating()
    if app.client.broker is None and app.job(task_id) is None:
        raise click.ClickException(
            f"The store has no job {task_id!r:.80}. Check the id; its record may have expired."
        )
    found = app.AsyncResult(task_id)
    value = found.get(timeout=timeout, propagate=False)
    if found.state not in states.PROPAGATE_STATES:
        click.echo(inert(str(value), keep_lines=True))
        return
    failure = (traceback and found.traceback) or f"{found.state}: {value!r}"
    click.echo(inert(redact(failure), keep_lines=True))
    raise click.exceptions.Exit(1)


@click.command()
@click.option("-Q", "--queues", metavar="A,B", help="Default: the default queue and task_queues.")
@click.option("-X", "--exclude-queues", metavar="A,B", help="Leave these alone.")
@click.option("-f", "--force", is_flag=True, help="The same as --yes.")
@yes_option
@click.pass_obj
def purge(target: Target, /, queues: str | None, exclude_queues: str | None, force: bool, yes: bool) -> None:
    """Delete the jobs that have not started. This cannot be undone."""
    app = target.app_for_operating()
    chosen = purging.configured_queues(app) if queues is None else split_names(queues)
    names = [name for name in chosen if name not in split_names(exclude_queues)]
    where = ", ".join(units.name("A queue's name", name) for name in names) or "no queue"
    # Jobs that come while the question is open have not been agreed to.
    began = None if app.client.sends_messages else app.client.store.now()
    if not (force or yes) and (count := sum(purging.count(app.client, name) for name in names)):
        confirm(f"Delete {counted(count, 'job')} from {where}, for good?")
    elif not (force or yes):  # what arrives from now on has not been agreed to
        names = []
    say(f"Purged {counted(purging.purge(app.client, names, began), 'job')} from {where}.")
