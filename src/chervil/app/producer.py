"""The way from a call to stored jobs, shared by `delay`, `delay_many`, `send_task` and their twins."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from chervil.app.overrides import PASSED, Call, Catcher, is_overridden
from chervil.app.request import Request, current_request, note_children, running_request
from chervil.app.result_sets import Results
from chervil.app.results import AsyncResult
from chervil.canvas.signatures import CALLBACK_OPTIONS, Signature, has_callbacks
from chervil.canvas.submit import Submission
from chervil.client.batcher import BulkAdd, forget_fates, note_failure
from chervil.client.kombu_errors import as_in_kombu
from chervil.client.limits import read_uses
from chervil.client.options import shared_options, without_app_connection
from chervil.client.plan import BasePlan, id_maker
from chervil.client.publish_signals import Outgoing
from chervil.client.store_backend import taken_id_error
from chervil.exceptions import ChervilError, InvalidOption
from chervil.utils import units
from chervil.utils.redaction import quoted

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

# Attributes of a task that are defaults for its calls.
_TASK_OPTIONS = (
    *("queue", "exchange", "routing_key", "priority", "expires"),
    *("serializer", "compression", "ignore_result"),
)
SEND_TASK_ORDER = (
    "countdown eta task_id producer connection router result_cls expires publisher link link_error "
    "add_to_parent group_id group_index retries chord reply_to time_limit soft_time_limit root_id parent_id "
    "route_name shadow chain task_type replaced_task_nesting"
)
_LIMITS = ("time_limit", "soft_time_limit")


def read_arguments(args: object, kwargs: object) -> Arguments:
    if not isinstance(args, tuple | list | None):
        raise InvalidOption(f"args takes a tuple or a list, such as (value,), not {quoted(args)}.")
    if not isinstance(kwargs, Mapping | None):
        raise InvalidOption(f"kwargs takes a dict, not {quoted(kwargs)}.")
    return args or (), dict(kwargs) if kwargs else {}


class Sender:
    """Sends calls of one task name. `task` is None if this process does not have it."""

    def __init__(self, app: Chervil, name: str, task: Task | None) -> None:
        self._app = app
        self._name = name
        self._task = task
        self._new_id = id_maker(app.conf)
        self._has_shadow = task is not None and task.overrides("shadow_name")

    @property
    def reads_arguments(self) -> bool:
        """Whether two calls with the same options may need different plans."""
        return self._has_shadow or self._app.router.reads_arguments

    def send(self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> AsyncResult:
        if options and type(catcher := options.get("producer")) is Catcher:
            return catcher.take(self._name, args, kwargs, options)
        try:
            if options and has_callbacks(options := without_app_connection(options)):
                return cast("AsyncResult", self._app.client.submit(self._workflow(args, kwargs, options)))
            job, has_new_id = self.job(args, kwargs, options), options.get("task_id") is None
            in_its_way = self._app.client.enqueue(job, has_new_id, options.get("connection"))
        except ChervilError as error:
            as_in_kombu(self._app.conf, error)
            raise
        return self._result(job, in_its_way, options)

    async def asend(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> AsyncResult:
        if options and has_callbacks(options := without_app_connection(options)):
            return cast("AsyncResult", await self._app.client.asubmit(self._workflow(args, kwargs, options)))
        job, has_new_id = self.job(args, kwargs, options), options.get("task_id") is None
        in_its_way = await self._app.client.aenqueue(job, has_new_id, options.get("connection"))
        return self._result(job, in_its_way, options)

    async def asend_through(
        self, task: Task | None, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> AsyncResult:
        """Like `asend`, after the overrides of `task.apply_async` and `send_task`, which are not async."""
        catcher = Catcher(self._app, task, Call(self._name, args, kwargs, options))
        if (call := catcher.call) is None:
            return cast("AsyncResult", catcher.returned)
        if task and self._app.is_eager:
            return await task._arun_eagerly(*call[1:])
        return await (self if call.name == self._name else self._app.sender_for(call.name)).asend(*call[1:])

    def send_many(self, calls: Iterable[Arguments], options: Mapping[str, Any]) -> Results:
        with BulkAdd() as bulk:
            options = without_app_connection(options)
            if self._task and (has_callbacks(options) or is_overridden(self._app, self._task)):
                sent = []
                for index, (call, own) in enumerate(self._one_by_one(bulk, calls, options)):
                    with _sending(index):
                        sent.append(self._task.apply_async(*call, **own))
                return Results.of(sent)
            jobs = bulk.jobs = self._jobs(calls, options)
            refused = bulk.refused = self._app.client.enqueue_many(jobs, options.get("connection"))
            return self._results(jobs, refused, options)

    async def asend_many(self, calls: Iterable[Arguments], options: Mapping[str, Any]) -> Results:
        with BulkAdd() as bulk:
            options = without_app_connection(options)
            if self._task and (has_callbacks(options) or is_overridden(self._app, self._task)):
                sent = []
                for index, (call, own) in enumerate(self._one_by_one(bulk, calls, options)):
                    with _sending(index):
                        sent.append(await self._task.aapply_async(*call, **own))
                return Results.of(sent)
            jobs = bulk.jobs = self._jobs(calls, options)
            refused = bulk.refused = await self._app.client.aenqueue_many(jobs, options.get("connection"))
            return self._results(jobs, refused, options)

    def _workflow(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Submission:
        return Submission(Signature(self._name, args, kwargs, {**options, "producer": PASSED}, app=self._app))

    def job(self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        """A job in the form that the app's backend takes."""
        given_id = options.get("task_id")
        job_id = self._new_id() if given_id is None else units.name("task_id", given_id)
        return self.plan(args, kwargs, options).job(self._app.client.codec, job_id, args, kwargs)

    def _jobs(self, calls: Iterable[Arguments], options: Mapping[str, Any]) -> list[Outgoing]:
        """All are built before any is sent, so that a bad call in the middle adds nothing."""
        refuse_task_id(options)
        if self.reads_arguments:
            return [self.job(args, kwargs, options) for args, kwargs in calls]
        build, codec = self.plan((), {}, options).bulk_builder, self._app.client.codec
        return [build(codec, self._new_id(), args, kwargs) for args, kwargs in calls]

    def _one_by_one(
        self, bulk: BulkAdd, calls: Iterable[Arguments], options: Mapping[str, Any]
    ) -> list[tuple[Arguments, Any]]:
        """Calls with callbacks or an override go singly. All are encoded first, to find a bad one."""
        refuse_task_id(options)
        own = {option: value for option, value in options.items() if option not in CALLBACK_OPTIONS}
        listed, codec = list(calls), self._app.client.codec
        bulk.jobs = [self.plan(*call, own).build(codec, self._new_id(), *call) for call in listed]
        return [(call, {**options, "task_id": job.id}) for call, job in zip(listed, bulk.jobs, strict=True)]

    def plan(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> BasePlan[Any]:
        app = self._app
        if self._has_shadow or app.router.reads_arguments:
            return self._make_plan(options, args, kwargs)
        if (parent := running_request()) is None:
            return app.client.plans.get(self, options, self._make_plan)
        owner = self, parent.id, parent.root_id, parent.options.priority
        return app.client.plans.get(owner, options, partial(self._make_plan_under, parent))

    def _make_plan_under(self, parent: Request, options: Mapping[str, Any]) -> BasePlan[Any]:
        """The jobs that send this call share a plan, and each adds only its own ids."""
        client = self._app.client
        plan = client.plans.get(
            (self, parent.options.priority),
            options,
            lambda given: client.plan(self._name, self.all_options((), {}, given, with_lineage=False)),
        )
        own = shared_options(plan.options)
        ids = _given({"root_id": own.root_id or parent.root_id, "parent_id": own.parent_id or parent.id})
        return plan.with_options(replace(own, **{key: units.name(key, each) for key, each in ids.items()}))

    def _make_plan(
        self, options: Mapping[str, Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> BasePlan[Any]:
        return self._app.client.plan(self._name, self.all_options(args, kwargs or {}, options))

    def all_options(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
        with_lineage: bool = True,
    ) -> dict[str, Any]:
        conf, parent = self._app.conf, running_request()
        # As in Celery: the call wins over the task, and the task over its route.
        chosen = _given(self.task_options()) | _given(options)
        if self._task is not None and self._task.uses:
            chosen["uses"] = read_uses(self._task.uses) | read_uses(chosen.get("uses", ()))
        chosen = {
            option: value for option, value in chosen.items() if value or option not in CALLBACK_OPTIONS
        }
        router = self._app.router
        merged = _given(router.route(self._name, args, kwargs, chosen, self._task)) | chosen
        if parent is not None:
            priority = parent.options.priority if conf.task_inherit_parent_priority else None
            lineage = {"root_id": parent.root_id, "parent_id": parent.id} if with_lineage else {}
            merged = _given({**lineage, "priority": priority}) | merged
        if self._task is not None and self._has_shadow:
            merged = _given({"shadow": self._task.shadow_name(args, kwargs, chosen)}) | merged
        return merged

    def _result(self, job: Outgoing, in_its_way: str | None, options: Mapping[str, Any]) -> AsyncResult:
        result = self._result_of(job.id, job.keep == 0, in_its_way, options)
        if current_request.get() is not None and options.get("add_to_parent", True):
            note_children([result.id])
        return result

    def _results(self, jobs: list[Outgoing], refused: dict[int, str], options: Mapping[str, Any]) -> Results:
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
            raise taken_id_error(job_id)
        result: AsyncResult = AsyncResult(in_its_way or job_id, self._app)
        # Inside a transaction the job does not exist until the commit.
        result.was_stored = options.get("connection") is None
        result.ignored, result._task_name = ignored, self._name
        result.is_duplicate = in_its_way is not None
        return result

    def task_options(self) -> dict[str, Any]:
        task = self._task
        if task is None:
            return {}
        if task.overrides("time_limit") and task.overrides("soft_time_limit"):
            hard, soft = (units.time_limit(name, getattr(task, name)) for name in _LIMITS)
            if hard and soft and soft > hard:
                raise InvalidOption(f"{task.name} has a soft_time_limit above its time_limit. Lower it.")
        # What merely repeats a setting is left out, so that it neither hides a route nor takes up room.
        return {option: getattr(task, option) for option in _TASK_OPTIONS if task.overrides(option)}


@contextmanager
def _sending(index: int) -> Iterator[None]:
    """Around one workflow of a bulk call, so that an error says which calls were sent."""
    try:
        yield
    except BaseException as error:
        note_failure(forget_fates(error), range(index), range(index, index + 1))
        raise


def refuse_task_id(options: Mapping[str, Any]) -> None:
    if options.get("task_id") is not None:
        raise InvalidOption("task_id names one job, and cannot be given for many.")


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {option: value for option, value in options.items() if value is not None}
