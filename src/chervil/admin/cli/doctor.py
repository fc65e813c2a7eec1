"""`chervil doctor`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from difflib import get_close_matches
from itertools import chain, islice
from types import ModuleType
from typing import NamedTuple

import click

from chervil.admin.cli.options import AppSource
from chervil.app import Chervil
from chervil.app.host import HostApp
from chervil.app.loader import celery_imports
from chervil.app.stored_calls import check_record
from chervil.beat.celery_scheduler import scheduler_class
from chervil.beat.entries import CodeEntries
from chervil.canvas.builtin import BUILT_IN
from chervil.client import backend
from chervil.client.celery_settings import ROWS, Support
from chervil.client.options import shared_options
from chervil.client.settings import DEFAULTS, Settings, is_refused
from chervil.client.worker_registry import live_workers
from chervil.exceptions import ChervilError, NotRegistered
from chervil.operations.display import plain_text
from chervil.store import open_store
from chervil.store.common import PollListener
from chervil.store.protocol import Risk, StoreMissing
from chervil.store.records import UNSTARTED, Query, State
from chervil.utils.units import counted
from chervil.worker.catalog import Catalog
from chervil.worker.config import Flags, configure

OK, WARNING, PROBLEM, UNKNOWN = "ok", "warning", "problem", "unknown"
_COLOURS = {PROBLEM: "red", Support.REFUSED: "red", WARNING: "yellow"}

_MOST_JOBS, _MOST_KINDS = 100_000, 50


class Finding(NamedTuple):
    verdict: str
    text: str
    is_last: bool = False  # the rest of its section could not be checked


@click.command()
@click.pass_obj
def doctor(source: AppSource, /) -> None:
    """Check an app's settings, tasks, store and queued calls. Exits with 1 if it finds a problem."""
    app = source.app_with_tasks() if source.app_name else source.app_for_operating()
    may_create = not source.app_name or bool(app.conf.store_create)
    app.conf.override({"store_create": False})
    sections: dict[str, Iterator[Finding]] = {
        "Settings": chain(_settings(app.conf), _schedules(app)),
        "Tasks": chain(
            _tasks(app), (Finding(WARNING, each) for each in celery_imports(app, source.app_name))
        ),
        "Store": _store(app, may_create),
    }
    if isinstance(app, HostApp):  # most of its settings are read by Celery itself
        sections = {"Celery app": _hosted(app), "Tasks": _tasks(app)}
        if app.conf.store_url:
            sections["Store"] = _store(app, may_create)
    elif app.tasks and (app.conf.store_url or not app.conf.broker_url):
        sections["Queued calls"] = _queued_calls(app)
    is_well = True
    for title, findings in sections.items():
        click.echo(title)
        is_cut_short = False
        for verdict, text, is_last in _to_first_error(findings):
            click.echo(f"  {click.style(f'{verdict:<13}', fg=_COLOURS.get(verdict))}{text}")
            is_well &= verdict not in (PROBLEM, Support.REFUSED)
            is_cut_short |= is_last
        if is_cut_short and title == "Store":  # so its queued calls cannot be read either
            break
    raise click.exceptions.Exit(0 if is_well else 1)


def _to_first_error(findings: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except ChervilError as error:
        yield Finding(PROBLEM, str(error), is_last=True)


def _settings(conf: Settings) -> Iterator[Finding]:
    """Checks each changed setting. Values are not shown, since some are passwords."""
    for name in sorted(set(conf.changed) - {"store_create"}):
        row = ROWS.get(name)
        if name not in DEFAULTS:
            if name.islower() and (near := get_close_matches(name, DEFAULTS, n=1, cutoff=0.85)):
                yield Finding(WARNING, f"{name} is not a setting. Did you mean {near[0]}?")
            elif name.islower() and not _is_code(conf[name]):
                yield Finding(UNKNOWN, f"{name}: kept for your own code.")
        elif row is None or row.support is Support.HONOURED:
            yield Finding(Support.HONOURED, name)
        elif row.support is Support.UNNECESSARY or is_refused(conf, name):
            yield Finding(row.support, f"{name}: {row.note}")
        else:
            yield Finding(Support.UNNECESSARY, f"{name}: With these settings it does nothing.")


def _is_code(value: object) -> bool:
    """A settings module's imports, such as `crontab`, are read along with its settings."""
    return callable(value) or isinstance(value, ModuleType)


def _schedules(app: Chervil) -> Iterator[Finding]:
    if app.conf.beat_schedule and scheduler_class(app) is None:
        yield Finding(OK, f"Valid schedules: {len(CodeEntries(app)())}.")


def _hosted(app: HostApp) -> Iterator[Finding]:
    yield from (Finding(Support.REFUSED, text) for text in app.refusals())
    yield from (
        Finding(OK, f"{label}: {text}") for label in ("celery", "reruns") for text in app.banner_rows()[label]
    )


def _tasks(app: Chervil) -> Iterator[Finding]:
    Catalog(app)
    served = configure(app, Flags()).queues
    count = sum(not name.startswith("celery.") for name in app.tasks)  # as in the worker's banner
    yield Finding(OK, f"{count} registered. A worker with no -Q serves {', '.join(served)}.")
    yield from (Finding(WARNING, text) for text in app.tasks.warnings)
    for name, task in sorted(app.tasks.items()):
        for part in ("Request", "Strategy"):
            if hasattr(task, part):
                yield Finding(
                    WARNING, f"{name} has a {part} of its own, which is not used. Use hooks or signals."
                )
    if "pickle" in " ".join(app.conf.accept_content) and not app.conf.signing_keys:
        yield Finding(WARNING, "Pickle is accepted, so whoever can add a job can run code. Set signing_keys.")


def _store(app: Chervil, may_create: bool) -> Iterator[Finding]:
    conf = app.conf
    if conf.store_url is None and conf.broker_url:
        yield Finding(OK, "None is named, so jobs go through the broker, which is not checked.")
        return
    with closing(open_store(backend.store_url(conf, app._home) or "", backend.store_options(conf))) as store:
        try:
            risks = store.check()
        except StoreMissing as missing:
            if not may_create:
                raise
            yield from _risks(conf, missing.risks)
            text = f"There is no store at {store.location} yet. The first worker or job creates it."
            yield Finding(OK, text, is_last=True)
            return
        started = time.perf_counter()
        store.now()
        yield Finding(OK, f"{store.location} answers in {(time.perf_counter() - started) * 1e3:.1f} ms.")
        yield from _risks(conf, risks)
        if conf.store_listen_url:
            with closing(store.listen("work")) as listener:  # which logs the cause
                if isinstance(listener, PollListener):
                    yield Finding(WARNING, "LISTEN does not work at store_listen_url, so workers will poll.")
        workers = live_workers(store)
        yield Finding(OK, f"Live workers: {len(workers)}.")
        for queue, counts in sorted(store.count().items()):
            if (waiting := counts.get(State.WAITING)) and not any(queue in each.queues for each in workers):
                yield Finding(WARNING, f"No live worker serves {queue!r}, where jobs wait: {waiting}.")


def _risks(conf: Settings, risks: Iterable[Risk]) -> Iterator[Finding]:
    for risk in risks:
        yield Finding(PROBLEM if risk.is_fatal and not conf.store_accept_risks else WARNING, risk.message)


def _queued_calls(app: Chervil) -> Iterator[Finding]:
    """Binds the calls that have yet to end to today's functions. Like failures are reported together."""
    client, count = app.client, 0
    if not client.keeps_records:
        return
    failures: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    live = (job for state in (*UNSTARTED, State.ACTIVE) for job in client.scan(Query(state=state)))
    for job in islice(live, _MOST_JOBS):
        try:
            if job.name not in BUILT_IN and shared_options(job.options).is_task_call:
                count += 1
                check_record(app, job)
        except NotRegistered:
            why = "No task here has this name. If it was renamed, give the new one aliases=."
            failures[WARNING, job.name, why].append(job.id)
        except (TypeError, ChervilError) as error:
            failures[PROBLEM, job.name, plain_text(str(error), 300)].append(job.id)
    for (verdict, name, why), ids in sorted(failures.items(), key=lambda each: -len(each[1]))[:_MOST_KINDS]:
        yield Finding(
            verdict, f"{counted(len(ids), 'call')} of {name} would fail, such as {', '.join(ids[:3])}: {why}"
        )
    failing = sum(map(len, failures.values()))
    yield Finding(OK, f"{count - failing:,} of {counted(count, 'call')} fit their tasks.")
    if next(live, None):
        yield Finding(WARNING, f"Only the first {_MOST_JOBS:,} jobs were checked.")
