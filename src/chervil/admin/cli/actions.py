"""The commands that change jobs and queues, and `export` and `import`."""

from __future__ import annotations

import math
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import click
from msgspec.structs import asdict

from chervil import operations
from chervil.admin.cli.options import (
    AppSource,
    Decorator,
    confirm,
    filter_options,
    json_option,
    option_group,
    yes_option,
)
from chervil.admin.cli.output import print_json, progress_bar, say
from chervil.app import Chervil
from chervil.client.limits import named_limits
from chervil.client.streams import amend_queue
from chervil.operations import Action, Filter
from chervil.operations.actions import (
    Effect,
    apply_to_workflow,
    effect_of,
    read_json,
    retry_from_step,
    start_cursor,
    value_from,
)
from chervil.operations.find import known_total
from chervil.operations.preview import preview
from chervil.operations.transfer import export_store, import_store
from chervil.operations.workflows import is_workflow
from chervil.utils import units
from chervil.utils.redaction import inert
from chervil.utils.units import counted

_choosing_jobs = option_group(
    click.argument("ids", metavar="[ID]...", nargs=-1),
    filter_options,
    click.option("--all", "everything", is_flag=True, help="Every job that it fits, with no filter."),
    yes_option,
    json_option,
    click.pass_obj,
)
_choosing_queues = option_group(
    click.argument("names", metavar="QUEUE...", nargs=-1, required=True), json_option, click.pass_obj
)


def _job_command(action: Action, about: str, *options: Decorator) -> click.Command:
    run = option_group(*options, _choosing_jobs)(lambda source, **given: _act(source, action, **given))
    return click.command(str(action), help=about)(run)


retry = _job_command(
    Action.RETRY,
    "Run dead letters or cancelled jobs again.\n\n"
    "A filter takes dead letters, unless it says --state cancelled. A workflow's id resumes it.",
    click.option("--args", metavar="JSON", help="New positional arguments for one task's job, as a list."),
    click.option("--kwargs", metavar="JSON", help="New keyword arguments for one task's job, as an object."),
    click.option("--data", metavar="JSON", help="New data for one queue's job."),
    click.option("--from-step", metavar="NAME", help="Run this durable step again, and those after it."),
)
cancel = _job_command(
    Action.CANCEL,
    "Cancel jobs that have not ended.\n\nA workflow's id stands for all its steps.",
    click.option("--terminate", is_flag=True, help="Stop those that are running, too."),
)
promote = _job_command(Action.PROMOTE, "Make delayed jobs due now.")
delete = _job_command(Action.DELETE, "Remove jobs that are not running, for good.")


def _act(
    source: AppSource,
    action: Action,
    ids: Sequence[str],
    everything: bool,
    yes: bool,
    as_json: bool,
    terminate: bool = False,
    from_step: str | None = None,
    **fields: Any,
) -> None:
    typed = {name: fields.pop(name, None) for name in ("args", "kwargs", "data")}
    changes = {name: read_json(f"--{name}", text) for name, text in typed.items() if text is not None}
    if changes and len(ids) != 1:
        raise click.UsageError(f"--{min(changes)} is for one job. Give its id.")
    has_filter = any(value is not None for value in fields.values())
    if bool(ids) == (has_filter or everything):
        raise click.UsageError("Give either the ids of jobs, or a filter such as --queue, or --all.")
    if fields["state"] not in (None, *action.states):
        raise click.UsageError(f"{action} takes jobs that are {_either(action)}, not {fields['state']}.")
    if from_step is not None and not ids:
        raise click.UsageError("--from-step needs the id of a job.")
    app, ids = source.app_for_operating(), list(dict.fromkeys(ids))
    if not ids:
        if action is Action.RETRY:
            fields["state"] = fields["state"] or "failed"
        effect, missed = _act_on_matching(app, action, Filter(**fields), yes, terminate), []
    elif changes or from_step is not None:
        if changes:
            done = ids if operations.retry_with(app, ids[0], changes | {"from_step": from_step}) else []
        else:
            done = retry_from_step(app, ids, str(from_step))
        effect, missed = effect_of(app, action, ids, done), [each for each in ids if each not in done]
    else:
        effect, missed = _act_on_ids(app, action, ids, yes, terminate)
    if as_json:
        details = {name: count for name, count in asdict(effect).items() if count}
        print_json({"changed": effect.changed, "unchanged": missed} | details)
    else:
        click.echo(effect.describe(action))
    if missed:
        found = list(zip(missed, app.client.records(missed), strict=True))
        reasons = [f"{each!r} is {record.state if record else 'not in the store'}" for each, record in found]
        fitting = _either(action) + (", and whose unique keys are free" if effect.barred else "")
        fitting += " and not past their expiry" if effect.expired else ""
        fitting += " and not parked" if any(job and job.awaits for _, job in found) else ""
        raise click.ClickException(f"{action} takes jobs that are {fitting}, but {', '.join(reasons)}.")


def _act_on_ids(
    app: Chervil, action: Action, ids: Sequence[str], yes: bool, terminate: bool
) -> tuple[Effect, list[str]]:
    """Also returns the ids for which nothing changed."""
    workflows = [each for each in ids if action in (Action.CANCEL, Action.RETRY) and is_workflow(app, each)]
    jobs = [each for each in ids if each not in workflows]
    if action in (Action.CANCEL, Action.DELETE) and not yes:
        steps = [step.id for each in workflows for step in operations.matching(app, Filter(workflow=each))]
        if not _confirm(app, action, [*jobs, *steps], start_cursor(app)):
            return Effect(), list(ids)
    changed = operations.apply(app, action, jobs, terminate)
    effect, done = effect_of(app, action, jobs, changed, terminate), set(changed)
    for workflow in workflows:
        effect += (own := apply_to_workflow(app, action, workflow, terminate))
        done |= {workflow} if own.changed else set()
    return effect, [each for each in ids if each not in done]


def _act_on_matching(app: Chervil, action: Action, wanted: Filter, yes: bool, terminate: bool) -> Effect:
    start, total = start_cursor(app), None  # jobs that are added while the user is being asked are left alone
    if not yes and not (total := _confirm(app, action, wanted, start)):
        return Effect()
    if yes and not wanted.error_group:
        total = known_total(app, action, wanted)
    with progress_bar(action.capitalize()) as show:
        for progress in operations.apply_to_matching(app, action, wanted, start, terminate):
            show(progress.changed, total)
    return progress.total


def _confirm(app: Chervil, action: Action, chosen: Sequence[str] | Filter, cursor: str) -> int:
    """Shows what the action would do and asks, unless it would do nothing. Returns the number of jobs."""
    with progress_bar("Counting"):
        seen = preview(app, action, chosen, cursor, math.inf)
    if seen.count:
        lines = [f"  {job.id}  {job.state}  {job.name}  {job.preview}".rstrip() for job in seen.sample]
        if seen.count > len(lines):
            names = ", ".join(f"{count:,} {name}" for name, count in seen.names.items())
            lines.append(f"  and {seen.count - len(lines):,} more. By name: {names}")
        click.echo("\n".join(map(inert, [*lines, *seen.consequences])), err=True)
        confirm(f"{action.capitalize()} {counted(seen.count, 'job')} in {app.client.store.location}?")
    return seen.count


def _either(action: Action) -> str:
    return " or ".join(action.states)


@click.command()
@click.argument("job_id", metavar="ID")
@click.argument("name")
@click.argument("value", default="")
@click.option("--workflow", "is_workflow", is_flag=True, help="Send it to the whole workflow of this id.")
@json_option
@click.pass_obj
def signal(
    source: AppSource, /, job_id: str, name: str, value: str, is_workflow: bool, as_json: bool
) -> None:
    """Send a signal to a job or a workflow.

    VALUE is JSON, or else plain text.
    """
    app = source.app_for_operating()
    job = None if is_workflow else app.job(job_id)
    awaited = [each for kind, each in job.waits_for if kind == "signal"] if job else []
    operations.signal(app, job_id, name, value_from(value), is_workflow)
    if awaited and name not in awaited:
        click.echo(f"That job still waits for the signal {' or '.join(map(repr, awaited))}.", err=True)
    if as_json:
        print_json({"sent": name})
    else:
        say(f"Sent {name!r} to {job_id}.")


@click.command()
@_choosing_queues
def pause(source: AppSource, /, names: Sequence[str], as_json: bool) -> None:
    """Start no more of these queues' jobs. Running ones go on."""
    _set_paused(source, names, True, as_json)


@click.command()
@_choosing_queues
def resume(source: AppSource, /, names: Sequence[str], as_json: bool) -> None:
    """Undo pause."""
    _set_paused(source, names, False, as_json)


def _set_paused(source: AppSource, names: Sequence[str], paused: bool, as_json: bool) -> None:
    app, names = source.app_for_operating(), [units.name("A queue's name", name) for name in names]
    known = {queue.name for queue in operations.queue_summaries(app)}
    for name in names:
        amend_queue(app.client.store, name, paused=paused)
        if name not in known:
            click.echo(f"The queue {name!r} has no jobs and no workers. Is that its name?", err=True)
    if as_json:
        print_json({"paused" if paused else "resumed": names})
    else:
        say(f"{'Paused' if paused else 'Resumed'} {', '.join(names)}.")


@click.command()
@click.argument("name")
@click.option("--rate", help="The cost that it allows: a number a second, or such as 60/m.")
@click.option("--burst", type=int, help="What may be spent of the rate at once.")
@click.option("--concurrency", type=int, help="The cost that may be running at once.")
@click.option("--lift", is_flag=True, help="Let its jobs run with no limit.")
@click.option("--clear", is_flag=True, help="Remove it. Jobs that still use it become dead letters.")
@json_option
@click.pass_obj
def limit(source: AppSource, /, name: str, lift: bool, clear: bool, as_json: bool, **limits: Any) -> None:
    """Set or replace a named limit."""
    if lift + clear + any(value is not None for value in limits.values()) != 1:
        raise click.UsageError("Give one of --rate, --concurrency, --lift and --clear.")
    named_limits(**limits)  # a mistake must not create a store
    app = source.app_for_operating(create=True)
    if clear:
        app.clear_limit(name)
    else:
        app.set_limit(name, **limits)
    if as_json:
        print_json({"cleared" if clear else "set": name})
    else:
        say(f"{'Cleared' if clear else 'Set'} the limit {name!r}.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), default="-")
@click.option("-Q", "--queue", "queues", multiple=True, help="Only this queue. It can be repeated.")
@click.option("--live", is_flag=True, help="Go on though workers run. A job that moves may be missed.")
@yes_option
@json_option
@click.pass_obj
def export(
    source: AppSource, /, file: Path, queues: Sequence[str], live: bool, yes: bool, as_json: bool
) -> None:
    """Write jobs, limits and schedules as JSON Lines."""
    app, is_piped = source.app_for_operating(), str(file) == "-"
    if (running := operations.workers(app)) and not live:
        raise click.ClickException(
            f"The store has {counted(len(running), 'live worker')}, so jobs may move while they are "
            "read, and be missed. Stop the workers first, or pass --live."
        )
    if unknown := set(queues) - app.counts().keys():
        raise click.ClickException(f"The queue {min(unknown)!r} has no jobs. `chervil queues` lists them.")
    if not is_piped and file.is_file() and not yes:
        confirm(f"Replace {file}?")
    with _writing(file) as output, progress_bar("Export") as show:
        count = export_store(app, output, queues, show)
    if as_json and not is_piped:
        print_json({"exported": count})
    else:
        click.echo(f"Exported {counted(count, 'job')}.", err=is_piped)


@contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    """Opens an export file. It appears only once it is complete, and only its owner can read it."""
    if str(path) == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)
    except OSError as error:
        raise click.ClickException(f"{path} cannot be written: {error.strerror}.") from error


@click.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--partial", "is_partial", is_flag=True, help="Accept an export with lines taken out.")
@click.option("--again", is_flag=True, help="Also bring back jobs that this file added before, if now gone.")
@json_option
@click.pass_obj
def import_(source: AppSource, /, file: IO[bytes], is_partial: bool, again: bool, as_json: bool) -> None:
    """Add an export's jobs, limits and schedules.

    FILE may be - for standard input. Nothing in the store is replaced, and it is safe to run again.
    """
    app = source.app_for_operating(create=True)
    with progress_bar("Import") as show:
        done = import_store(app, file, is_partial=is_partial, again=again, on_progress=show)
    if as_json:
        print_json(done)
    else:
        skipped = (
            f" Skipped {done.skipped:,} that the store has, or had from this file." if done.skipped else ""
        )
        click.echo(f"Imported {counted(done.added, 'job')}.{skipped}")
