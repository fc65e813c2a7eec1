"""The way from a call to stored jobs, shared by `delay`, `delay_many`, `send_task` and their twins."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from chervil.app.request import Request, current_request, note_children, running_request
from chervil.app.result_sets import Results
from chervil.app.results import AsyncResult
from chervil.broker.routing import Topology
from chervil.canvas.signatures import Signature, has_callbacks
from chervil.client.failures import BulkAdd
from chervil.client.plan import CALL_OPTIONS, SHAREABLE, TIMING_OPTIONS, Plan, make_plan, new_id, with_timing
from chervil.client.reuse import check_rerun
from chervil.client.routes import declared_queues
from chervil.client.settings import Settings
from chervil.client.sync_async import AWAITED
from chervil.exceptions import DuplicateJob, InvalidOption
from chervil.store.records import NewJob
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

# Attributes of a task that are defaults for its calls.
_TASK_OPTIONS = (
    *("queue", "exchange", "routing_key", "priority", "expires"),
    *("serializer", "compression", "ignore_result"),
)
_FROM_NOW = frozenset({"countdown", "expires"})
_MOST_PLANS = 256  # kept for each task


def read_arguments(args: object, kwargs: object) -> Arguments:
    if not isinstance(args, tuple | list | None):
        raise InvalidOption(f"args takes a tuple or a list, such as (value,), not {args!r:.80}.")
    if not isinstance(kwargs, Mapping | None):
        raise InvalidOption(f"kwargs takes a dict, not {kwargs!r:.80}.")
    return args or (), dict(kwargs) if kwargs else {}


class Sender:
    """Sends calls of one task name. `task` is None if this process does not have it."""

    def __init__(self, app: Chervil, name: str, task: Task | None) -> None:
        self._app = app
        self._name = name
        self._task = task
        self._plans: dict[Hashable, Plan] = {}
        self._has_shadow = task is not None and task.overrides("shadow_name")

    @property
    def reads_arguments(self) -> bool:
        """Whether two calls with the same options may need different plans."""
        return self._has_shadow or self._app.router.reads_arguments

    def send(self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> AsyncResult:
        if options and has_callbacks(options):
            return cast("AsyncResult", self.signature(args, kwargs, options).apply_async())
        job = self._lone_job(args, kwargs, options)
        refused = self._app.client.add([job], options.get("connection"))
        if refused and refused[0] == job.id:
            refused = self._app.client.add([self._as_rerun(job)], options.get("connection"))
        return self._result(job, refused, options)

    async def asend(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> AsyncResult:
        if options and has_callbacks(options):
            return cast("AsyncResult", await self.signature(args, kwargs, options).aapply_async())
        job = self._lone_job(args, kwargs, options)
        refused = await self._app.client.aadd([job], options.get("connection"))
        if refused and refused[0] == job.id:
            rerun = await AWAITED.run(self._as_rerun, job)
            refused = await self._app.client.aadd([rerun], options.get("connection"))
        return self._result(job, refused, options)

    def send_many(self, calls: Iterable[Arguments], options: Mapping[str, Any]) -> Results:
        with BulkAdd() as bulk:
            jobs = bulk.jobs = self._jobs(calls, options)
            refused = bulk.refused = self._app.client.add(jobs, options.get("connection"))
            return self._results(jobs, refused, options)

    async def asend_many(self, calls: Iterable[Arguments], options: Mapping[str, Any]) -> Results:
        with BulkAdd() as bulk:
            jobs = bulk.jobs = self._jobs(calls, options)
            refused = bulk.refused = await self._app.client.aadd(jobs, options.get("connection"))
            return self._results(jobs, refused, options)

    def signature(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Signature:
        return Signature(self._name, args, kwargs, options, app=self._app)

    def job(self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> NewJob:
        given_id = options.get("task_id")
        job_id = new_id() if given_id is None else units.name("task_id", given_id)
        return self.plan(args, kwargs, options).job(self._app.client.codec, job_id, args, kwargs)

    def _lone_job(self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> NewJob:
        job = self.job(args, kwargs, options)
        if options.get("task_id") is not None:
            job.rerun = False  # until we know whose record it would replace, which a new id never has to read
        elif foresight := self._app.client.foresight:
            foresight.before_add(job)
        return job

    def _as_rerun(self, job: NewJob) -> NewJob:
        check_rerun(job.name, self._app.client.records([job.id])[0])
        job.rerun = True
        return job

    def _jobs(self, calls: Iterable[Arguments], options: Mapping[str, Any]) -> list[NewJob]:
        """All are built before any is sent, so that a bad call in the middle adds nothing."""
        if options.get("task_id") is not None:
            raise InvalidOption("task_id names one job, and cannot be given for many.")
        if self.reads_arguments:
            return [self.job(args, kwargs, options) for args, kwargs in calls]
        build, codec = self.plan((), {}, options).job, self._app.client.codec
        return [build(codec, new_id(), args, kwargs) for args, kwargs in calls]

    def plan(self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> Plan:
        """Making one costs several times the rest of a call, so calls that are alike share it."""
        conf, parent = self._app.conf, running_request()
        if (
            options
            and not TIMING_OPTIONS.isdisjoint(options)
            and not (self.reads_arguments or conf.sends_messages)
        ):
            rest = dict(options)
            timing = {key: value for key in TIMING_OPTIONS if (value := rest.pop(key, None)) is not None}
            return with_timing(conf, self.plan(args, kwargs, rest), timing)
        key = conf.revision if parent is None and not options else _likeness(conf.revision, parent, options)
        if plan := self._plans.get(key):
            return plan
        merged = self.all_options(args, kwargs, options)
        if not conf.sends_messages and (merged.get("routing_key") or merged.get("exchange")):
            merged["queue"] = bound_queue(conf, merged)
        plan = self._plan_message(merged) if conf.sends_messages else make_plan(conf, self._name, merged)
        if key is not None and not self.reads_arguments and _FROM_NOW.isdisjoint(merged):
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def all_options(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        conf, parent = self._app.conf, running_request()
        # As in Celery: the call wins over the task, and the task over its route.
        chosen = _given(self.task_options()) | _given(options)
        router = self._app.router
        merged = _given(router.route(self._name, args, kwargs, chosen, self._task)) | chosen
        if parent is not None:
            priority = parent.options.priority if conf.task_inherit_parent_priority else None
            merged = (
                _given({"root_id": parent.root_id, "parent_id": parent.id, "priority": priority}) | merged
            )
        if self._task is not None and self._has_shadow:
            merged = _given({"shadow": self._task.shadow_name(args, kwargs, chosen)}) | merged
        return merged

    def _plan_message(self, options: dict[str, Any]) -> Plan:
        from chervil.broker.compose import plan_message

        assert self._app.client.broker is not None
        return plan_message(self._app.client.broker, self._name, options)

    def _result(self, job: NewJob, refused: dict[int, str], options: Mapping[str, Any]) -> AsyncResult:
        result = self._result_of(job.id, job.keep == 0, refused.get(0), options)
        if current_request.get() is not None and options.get("add_to_parent", True):
            note_children([result.id])
        return result

    def _results(self, jobs: list[NewJob], refused: dict[int, str], options: Mapping[str, Any]) -> Results:
        ids = [job.id for job in jobs]
        standing = [refused.get(index, job_id) for index, job_id in enumerate(ids)] if refused else ids
        if options.get("add_to_parent", True):
            note_children(standing)
        # The calls share their options, unless a route that reads arguments has told them apart.
        ignored = [job.keep == 0 for job in (jobs if self.reads_arguments else jobs[:1])]
        return Results(
            standing,
            lambda index: self._result_of(
                ids[index], ignored[index % len(ignored)], refused.get(index), options
            ),
        )

    def _result_of(
        self, job_id: str, ignored: bool, in_its_way: str | None, options: Mapping[str, Any]
    ) -> AsyncResult:
        if in_its_way == job_id:
            raise DuplicateJob(f"Job {job_id} has not ended. Wait for it, revoke it, or use another task_id.")
        result: AsyncResult = AsyncResult(in_its_way or job_id, self._app)
        # Inside a transaction the job does not exist until the commit.
        result.was_stored = options.get("connection") is None
        result.ignored = ignored
        result.is_duplicate = in_its_way is not None
        return result

    def task_options(self) -> dict[str, Any]:
        task = self._task
        if task is None:
            return {}
        # What merely repeats a setting is left out, so that it neither hides a route nor takes up room.
        return {option: getattr(task, option) for option in _TASK_OPTIONS if task.overrides(option)}


def _likeness(revision: int, parent: Request | None, options: Mapping[str, Any]) -> Hashable:
    """Equal for calls that can share a plan; None for one that can share with no other."""
    key: list[object] = [revision, parent and (parent.id, parent.root_id, parent.options.priority)]
    for option, value in options.items():
        if value is None or option == "task_id":
            continue
        if option == "connection":  # no plan holds it, but making one for a broker refuses it
            key.append(option)
        elif type(value) in SHAREABLE and option in CALL_OPTIONS:
            key += option, type(value), value
        else:
            return None
    return tuple(key)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {option: value for option, value in options.items() if value is not None}


def bound_queue(conf: Settings, options: Mapping[str, Any]) -> str:
    topology = Topology(conf)
    route = topology.route(options)
    exchange, key = route.exchange, route.routing_key
    if not exchange.name:
        return key
    queues = [
        queue
        for queue in dict.fromkeys([*declared_queues(conf), route.queue or key])
        for bound_to, pattern in topology.spec(queue).bindings
        if bound_to.name == exchange.name and _binds(exchange.type, pattern, key)
    ]
    if len(set(queues)) != 1:
        raise InvalidOption(
            f"On a store a job goes to one queue, but exchange {exchange.name!r} with routing_key {key!r} "
            f"leads to {' and '.join(queues) or 'none'}. Bind one in task_queues, or give only queue=."
        )
    return queues[0]


def _binds(kind: str, pattern: str, key: str) -> bool:
    if kind != "topic":
        return kind == "fanout" or pattern == key
    wildcards = {"*": r"\.[^.]*", "#": r"(\..*)?"}
    words = (wildcards.get(word) or re.escape(f".{word}") for word in pattern.split("."))
    return bool(re.fullmatch("".join(words), f".{key}"))
