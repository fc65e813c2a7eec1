"""Prints tables for a person, or JSON for a script. Text from a store is escaped first."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import click
import msgspec
from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from chervil.beat.storage import ScheduleInfo
from chervil.operations import ErrorGroup, JobDetail, JobSummary, LimitSummary, QueueSummary
from chervil.operations.display import DisplayValue, Failure
from chervil.operations.history import Bucket
from chervil.store.records import State
from chervil.utils.redaction import inert
from chervil.utils.units import duration, relative

_STATE_STYLES = {
    "waiting": "cyan",
    "delayed": "blue",
    "blocked": "magenta",
    "active": "yellow",
    "completed": "green",
    "failed": "red",
    "cancelled": "dim",
}
_WIDE = 120
_PIPED_WIDTH = 4_000  # so that grep sees whole lines
_ALWAYS = (State.WAITING, State.ACTIVE, State.FAILED)
_BARS = " ▁▂▃▄▅▆▇█"


def console() -> Console:
    return Console(
        width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False, markup=False, emoji=False
    )


def print_json(value: object) -> None:
    """Prints JSON as ASCII, so that it cannot hold terminal control characters."""
    click.echo(_dumps(value))


def print_json_array(values: Iterable[object]) -> None:
    """Prints a JSON array one item at a time, so that it need not fit in memory."""
    opening = "["
    for value in values:
        sys.stdout.write(opening + _dumps(value))
        opening = ",\n"
    click.echo("[]" if opening == "[" else "]")


def _dumps(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value))


def print_trimmed(view: RenderableType) -> None:
    """Prints `view` without the spaces that pad a table's last column."""
    screen = console()
    with screen.capture() as captured:
        screen.print(view)
    click.echo("\n".join(line.rstrip(" ") for line in captured.get().splitlines()))


def say(text: str) -> None:
    click.echo(inert(text))


def cell(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    if value is None or value == "":
        return Text("-", "dim")
    if type(value) is int:
        return Text(f"{value:,}", style if value else "dim")
    return Text(inert(str(value)), style)


def paragraph(text: str, style: str = "") -> Text:
    return Text(inert(text.rstrip(), keep_lines=True), style)


def in_state(value: object, state: str) -> Text:
    return cell(value, _STATE_STYLES[state])


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Builds a table. A heading's prefix sets its column: ">" aligns right, "~" is cut, "+" wraps."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        made.add_column(
            heading.lstrip(">~+"),
            justify="right" if heading[0] == ">" else "left",
            no_wrap=heading[0] not in "~+",
            overflow="fold" if heading[0] == "+" else "ellipsis",
        )
    for row in rows:
        cells = list(map(cell, row))
        for each, heading in zip(cells, headings, strict=True):
            each.no_wrap = heading[0] != "+"
        made.add_row(*cells)
    return made


def show(made: Table, when_empty: str) -> None:
    if made.row_count and not console().is_terminal:
        click.echo("\n".join(_plain_lines(made)))
    else:
        print_trimmed(made if made.row_count else when_empty)


def _plain_lines(made: Table) -> list[str]:
    """Lays out a table for a pipe, with no colour or fitting. That is ten times faster than rich."""
    columns = []
    for column in made.columns:
        texts = [str(column.header), *map(str, column.cells)]
        width = max(map(cell_len, texts))
        pad = str.rjust if column.justify == "right" else str.ljust
        columns.append([pad(text, width - cell_len(text) + len(text)) for text in texts])
    header, *rows = ("  ".join(row) for row in zip(*columns, strict=True))
    top = [header, "─" * cell_len(header)] if made.show_header else []
    return [line.rstrip(" ") for line in (*top, *rows)]


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function of (done, total) that updates a progress bar, drawn only on a terminal."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def queues(summaries: Sequence[QueueSummary]) -> Table:
    """Tabulates queues. A state with no jobs gets no column, unless it is in `_ALWAYS`."""
    states = [state for state in State if state in _ALWAYS or any(each.counts[state] for each in summaries)]

    def row(queue: QueueSummary) -> list[object]:
        counts = [
            in_state(f"{queue.counts[state]:,}+" if state in queue.capped else queue.counts[state], state)
            for state in states
        ]
        oldest = None if (seconds := queue.oldest_waiting_seconds) is None else duration(seconds)
        return [queue.name, *counts, oldest, len(queue.workers), _notes(queue)]

    headings = ["+queue", *(f">{state}" for state in states), ">oldest", ">workers", "+notes"]
    return table(headings, map(row, summaries))


def _notes(queue: QueueSummary) -> Text:
    notes = {
        "paused": queue.paused,
        "no worker": queue.is_unserved,
        f"{queue.concurrency} at once": queue.concurrency,
        f"{queue.rate_text}": queue.rate,
        f"burst {queue.burst}": queue.burst,
    }
    return cell(", ".join(note for note, applies in notes.items() if applies), "yellow")


def limits(found: Sequence[LimitSummary]) -> Table:
    rows = ([each.kind, each.name, each.key, each.concurrency, each.rate_text, each.burst] for each in found)
    return table(["kind", "+name", "key", ">concurrency", ">rate", ">burst"], rows)


def jobs(summaries: Iterable[JobSummary]) -> Table:
    def row(job: JobSummary) -> list[Text]:
        when = relative(job.listed_at)
        about = job.parking or (cell(_error_line(job.error), "red") if job.error else job.preview)
        return list(map(cell, [job.id, in_state(job.state, job.state), job.queue, job.name, when, about]))

    rows = map(row, summaries)
    if console().width >= _WIDE:
        return table(["id", "state", "queue", "name", ">when", "~error or arguments"], rows)
    two_lines = (
        (Text.assemble(job_id, "\n  ", state, ", ", when), Text.assemble(name, " on ", queue, "\n", about))
        for job_id, state, queue, name, when, about in rows
    )
    return table(["id", "~job"], two_lines)


def job(detail: JobDetail) -> Group:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    for label, value in {
        "id": detail.id,
        "name": detail.name,
        "queue": detail.queue,
        "state": in_state(detail.state, detail.state),
        "why": detail.held_by,
        "worker": detail.runs_on and f"{detail.runs_on.worker.id}, in process {detail.runs_on.pid}",
        "priority": detail.priority,
        "created": _moment(detail.created_at),
        "due": _moment(detail.due_at),
        "started": _moment(detail.started_at),
        "ended": _moment(detail.ended_at),
        "retries": detail.retries,
        "losses": detail.losses,
        "tags": ", ".join(detail.tags),
        "workflow": detail.workflow,
        "ended by": detail.cause,
        "options": _json(detail.options) if detail.options else None,
        "arguments": _display_value(detail.data),
        "progress": detail.progress and _display_value(detail.progress),
        "result": detail.result and _display_value(detail.result),
    }.items():
        if value:
            facts.add_row(label, cell(value))
    parts: list[RenderableType] = [facts]
    for title, part in _sections(detail):
        parts += Text(f"\n{title}", "bold"), part
    return Group(*parts)


def _sections(detail: JobDetail) -> Iterator[tuple[str, RenderableType]]:
    if detail.holders:
        yield "In its way", jobs(detail.holders)
    elif detail.is_holder_missed:
        yield (
            "In its way",
            Text("Not found, but there are too many jobs to look at all. Try `chervil jobs --key`."),
        )
    if detail.parents:
        yield f"Depends on {detail.parent_count:,}", jobs(detail.parents)
    if detail.steps:
        steps = [
            (each.name, each.kind, each.state, relative(each.at), each.value and _display_value(each.value))
            for each in detail.steps
        ]
        title = (
            "Steps"
            if len(steps) == detail.step_count
            else f"Last {len(steps)} of {detail.step_count:,} steps"
        )
        yield title, table(["+name", "kind", "state", ">when", "+value"], steps)
    if detail.attempts:
        rows = [
            (
                each.number,
                _moment(each.ended_at),
                _error_line(each.error) if each.error else "Its worker was lost.",
                "by hand" if each.was_retried_by_hand else None,
            )
            for each in detail.attempts
        ]
        yield "Earlier attempts", table([">attempt", "ended", "+error", "retried"], rows)
    if detail.log:
        lines: list[Sequence[object]] = []
        for line in detail.log:
            lines += [(None, None, None, cell("Lines are left out.", "dim"))] if line.follows_gap else []
            lines.append((line.attempt, relative(line.at), line.kind, _display_value(line.content)))
        yield (
            "Log, in part" if detail.is_log_cut else "Log",
            table([">attempt", ">when", "kind", "+text"], lines),
        )
    if error := detail.error:
        yield "Error", paragraph(error.traceback or _error_line(error), "red")


def dead_letters(groups: Iterable[ErrorGroup]) -> Table:
    rows = [
        (
            each.id,
            each.count,
            cell(each.signature, "red"),
            ", ".join(each.names),
            relative(each.last_at),
            each.example_id,
        )
        for each in groups
    ]
    headings = [
        "id",
        ">jobs",
        "+error",
        "~names",
        ">latest",
        *(["example"] if console().width >= _WIDE else []),
    ]
    return table(headings, [row[: len(headings)] for row in rows])


def schedules(listed: Iterable[ScheduleInfo]) -> Table:
    def row(each: ScheduleInfo) -> list[object]:
        ticks = [
            tick and f"{each.clock_time(tick)} ({relative(tick.timestamp())})"
            for tick in (each.next_tick, each.last_sent_at)
        ]
        trouble = cell(each.error or (None if each.has_scheduler else "no scheduler"), "yellow")
        return [
            each.name,
            each.task,
            f"{each.in_words} ({each.timezone})",
            *ticks,
            each.fired,
            each.skipped,
            trouble,
        ]

    return table(
        ["name", "~task", "+schedule", "+next", "+last", ">fired", ">skipped", "+notes"], map(row, listed)
    )


def throughput(buckets: Sequence[Bucket]) -> Table:
    """Draws recent rates as sparklines. The last bucket is still filling, so it is left out."""
    whole = buckets[:-1]
    lines = Table.grid(padding=(0, 2))
    for field, style in (("completed", "green"), ("failed", "red"), ("retried", "yellow")):
        rates = [getattr(bucket, field) / bucket.seconds for bucket in whole]
        top = max(rates) or 1
        bars = "".join(_BARS[math.ceil(rate / top * 8)] for rate in rates)
        lines.add_row(field, Text(f"{rates[-1]:>10,.1f}/s", style), Text(bars, style))
    for label, mean in (("mean wait", whole[-1].wait_seconds), ("mean run", whole[-1].run_seconds)):
        lines.add_row(label, Text(f"{duration(mean) if mean else '-':>12}"))
    return lines


def _error_line(error: Failure) -> str:
    return f"{error.type}: {error.message}".rstrip(": ")


def _moment(at: float | None) -> str | None:
    return None if at is None else f"{datetime.fromtimestamp(at).astimezone():%F %T %Z} ({relative(at)})"


def _display_value(shown: DisplayValue) -> str:
    return shown.problem or _json(shown.value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
