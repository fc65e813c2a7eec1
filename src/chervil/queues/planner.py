"""Turns the arguments of `add`, `add_bulk` and `add_flow` into records, by way of the plan that tasks use."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypedDict

from msgspec.structs import replace

from chervil.client.options import JobOptions
from chervil.client.plan import SHAREABLE, Plan, make_plan, new_id, read_when
from chervil.exceptions import InvalidOption
from chervil.store.records import FOREVER, MAX_BATCH_JOBS, Edge, Links, NewJob, Unique
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil

DEFAULT_MAX_ATTEMPTS = 3

Options = Mapping[str, Any]
Spec = Mapping[str, Any]  # "name", "data", and options


class AddOptions(TypedDict, total=False):
    priority: int | None
    delay: units.Duration | None
    ttl: units.Duration | None
    timeout: units.Duration | None
    max_attempts: int | None
    backoff: units.Duration | None
    job_id: str | None
    unique_key: str | None
    unique_mode: str | None
    unique_for: units.Duration | None
    depends_on: Any
    on_parent_failure: str | None
    tags: str | Iterable[str] | None
    lifo: bool | None
    stall_timeout: units.Duration | None
    keep_completed_age: units.Duration | None
    keep_completed_count: int | None
    group_key: str | None
    connection: object


_KNOWN = frozenset(AddOptions.__annotations__)
_AS_FOR_TASKS = {"delay": "countdown", "ttl": "expires", "timeout": "time_limit"}
_READ_HERE = ("max_attempts", "backoff", "job_id", "connection")
# Most differ from job to job, so a plan is made with a stand-in, and shared.
_KEYS = frozenset({"unique_key", "group_key"})
_PER_JOB = _KEYS | {"job_id", "connection"}
_NO_KEYWORDS: dict[str, Any] = {}


class Planner:
    def __init__(self, app: Chervil) -> None:
        self._app = app
        self._shared_plan = lru_cache(1_024, typed=True)(self._plan_for_sharing)

    def job(self, queue: str, name: str, data: Any, options: Options) -> NewJob:
        app = self._app
        if not options and type(name) is str:
            plan = self._shared_plan(app.conf.revision, queue, name)
            return plan.job(app.client.codec, new_id(), (data,), _NO_KEYWORDS)
        return self._job(self._plan(queue, name, options), data, options.get("job_id"))

    def jobs(self, queue: str, specs: Iterable[Spec | Sequence[Any]], shared: Options) -> list[NewJob]:
        """All are built before any is sent, so that a bad one in the middle adds nothing."""
        if shared.get("job_id") is not None:
            raise InvalidOption("job_id names one job, and cannot be given for many.")
        jobs: list[NewJob] = []
        last, plan = None, None
        for spec in specs:
            name, data, own = (*spec, None) if type(spec) is tuple and len(spec) == 2 else _read(spec)
            if own and not (own.keys() <= _KEYS and None not in own.values()):
                jobs.append(self.job(queue, name, data, {**shared, **own}))
                continue
            # Neighbours that differ only in their data and keys share a plan.
            if plan is None or last != (name, own and own.keys()):
                last, plan = (name, own and own.keys()), self._plan(queue, name, {**shared, **(own or {})})
            jobs.append(self._job(_with_keys(plan, own) if own else plan, data, None))
        return jobs

    def flow(self, queue: str, root: Spec) -> list[NewJob]:
        """Children come before their parents. Ids follow from the root's, so a repeat adds nothing."""
        root_id = units.name("job_id", root.get("job_id") or new_id())
        ids = itertools.chain([root_id], (f"{root_id}.{number}" for number in itertools.count(1)))
        jobs: list[NewJob] = []
        try:
            self._add_tree(queue, root, ids, root_id, jobs)
        except RecursionError:
            raise InvalidOption("The flow is nested too deeply, or holds itself. Flatten it.") from None
        if len({job.id for job in jobs}) < len(jobs):
            raise InvalidOption("Two jobs of the flow have the same job_id.")
        return jobs

    def _add_tree(self, queue: str, spec: Spec, ids: Iterator[str], flow: str, jobs: list[NewJob]) -> str:
        name, data, options = _read(spec)
        queue, job_id = options.pop("queue", None) or queue, next(ids)
        children = [self._add_tree(queue, each, ids, flow, jobs) for each in options.pop("children", ())]
        if options.get("unique_key") is not None:
            raise InvalidOption("A job in a flow takes no unique_key. Give the flow a job_id instead.")
        plan = self._plan(queue, name, options)
        when = read_when({key: value for key, value in options.items() if value is not None})
        links = plan.links or Links()
        parents = tuple(dict.fromkeys([*(Edge(child, when) for child in children), *links.parents]))
        if len(parents) > MAX_BATCH_JOBS:
            raise InvalidOption(f"A job has at most {MAX_BATCH_JOBS:,} children. Nest them under several.")
        plan = replace(plan, links=replace(links, parents=parents, workflow=flow))
        jobs.append(self._job(plan, data, options.get("job_id") or job_id))
        return jobs[-1].id

    def _job(self, plan: Plan, data: Any, given_id: object) -> NewJob:
        job_id = new_id() if given_id is None else units.name("job_id", given_id)
        job = plan.job(self._app.client.codec, job_id, (data,), _NO_KEYWORDS)
        job.rerun = False
        return job

    def _plan(self, queue: str, name: str, options: Options) -> Plan:
        common = {}
        for option, value in options.items():
            if value is not None:
                common[option] = value = "-" if option in _PER_JOB else value
                if type(value) not in SHAREABLE or option in ("delay", "ttl"):  # those count from now
                    return self._make_plan(queue, name, options)
        if type(name) is not str or type(queue) is not str:
            return self._make_plan(queue, name, options)
        plan = self._shared_plan(self._app.conf.revision, queue, name, **common)
        return _with_keys(plan, options)

    def _plan_for_sharing(self, revision: int, queue: str, name: str, /, **options: Any) -> Plan:
        return self._make_plan(queue, name, options)

    def _make_plan(self, queue: str, name: str, options: Options) -> Plan:
        _refuse_unknown(options)
        conf = self._app.conf
        given = {option: value for option, value in options.items() if value is not None}
        for option in _AS_FOR_TASKS.keys() & given.keys():
            units.time_limit(option, given[option])  # so that a mistake is reported under its own name
        call = {_AS_FOR_TASKS.get(key, key): value for key, value in given.items() if key not in _READ_HERE}
        call = {"queue": queue, "keep_completed_age": conf.result_expires or FOREVER} | call
        plan = make_plan(conf, units.name("A job's name", name), call)
        backoff = given.get("backoff")
        plan.options = replace(
            JobOptions.decode(plan.options),
            max_attempts=units.whole_number(
                "max_attempts", given.get("max_attempts", DEFAULT_MAX_ATTEMPTS), 1
            ),
            backoff=None if backoff is None else units.time_limit("backoff", backoff) or 0.0,
        ).encode()
        return plan


def _with_keys(plan: Plan, options: Options) -> Plan:
    if (links := plan.links) is None:
        return plan
    key, unique = links.group_key, links.unique
    if key and "group_key" in options:
        key = units.name("group_key", options["group_key"])
    if unique and "unique_key" in options:
        unique = Unique(units.name("unique_key", options["unique_key"]), unique.mode, unique.window)
    return replace(plan, links=Links(links.parents, links.workflow, key, unique, links.tags))


def _read(spec: object) -> tuple[str, Any, dict[str, Any]]:
    if type(spec) is dict or isinstance(spec, Mapping):
        options = dict(spec)
        name, data = options.pop("name", None), options.pop("data", None)
    elif isinstance(spec, tuple | list) and len(spec) == 2:
        (name, data), options = spec, {}
    else:
        name = None
    if name is None:
        raise InvalidOption(f"A job is a (name, data) pair, or a dict with a 'name', not {spec!r:.80}.")
    if "connection" in options:
        raise InvalidOption("connection applies to the whole call. Give it there, and not to one job.")
    return name, data, options


def _refuse_unknown(options: Options) -> None:
    for option in options.keys() - _KNOWN - {"group_id"}:  # the plan has better words for that one
        nearest = get_close_matches(str(option), _KNOWN, n=1, cutoff=0)[0]
        raise InvalidOption(f"A queue's job has no option {option!r}; the nearest is {nearest!r}.")
