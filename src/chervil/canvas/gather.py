"""Passes the steps of a workflow that is about to be stored through the overrides of sending."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from chervil.app.overrides import Call, Catcher, is_overridden, pass_through
from chervil.canvas.compiler import PLUMBING, Graph, Input, Step
from chervil.canvas.inputs import input_count, request_of
from chervil.client import large_workflows
from chervil.client.actions import workflow_of
from chervil.client.backend import Backend
from chervil.client.options import context_of
from chervil.exceptions import InvalidOption
from chervil.store.records import ENDED, Amend, ClaimedJob, JobRecord, When

if TYPE_CHECKING:
    from chervil.app import Chervil


def gather(app: Chervil, graph: Graph, store_late: Callable[[list[Step]], object]) -> list[Step]:
    """Returns the steps to store now, each as the overrides have left it.

    As in Celery, a step that an override does not send holds back all that depends on it. If the override
    sends it afterwards, `store_late` is given it and the steps that it frees.
    """
    steps = graph.steps.values()
    if not any(is_overridden(app, app.tasks.get(name)) for name in {step.task for step in steps}):
        return list(steps)
    offered: set[str] = set()
    sent: set[str] = set()

    def advance() -> list[Step]:
        ready = []
        for step in steps:
            if step.id not in offered and all(
                edge.parent in sent or edge.parent not in graph.steps for edge in step.parents
            ):
                offered.add(step.id)
                call: Call | None = _call_for(app, step)
                if call and step.task not in PLUMBING:
                    call = offer(step, call)
                if call:
                    ready.append(accept(step, call))
        return ready

    def offer(step: Step, call: Call) -> Call | None:
        try:
            return pass_through(app, call, partial(resume, step))
        except _InputNeeded:
            edge = step.parents[-1]
            is_given_one = step.place["input"] == Input.ONE and edge.when is When.SUCCESS
            if not is_given_one or edge.parent not in graph.steps:
                raise
        step.place["is_unsent"] = graph.steps[edge.parent].place["sends_next"] = True
        with suppress(_InputNeeded):  # what `send_task` adds, such as a tenant, is known only here
            return Catcher(app, None, call).call
        return call

    def accept(step: Step, call: Call) -> Step:
        sent.add(step.id)
        return _changed(step, call)

    def resume(step: Step, call: Call) -> None:
        store_late([accept(step, call), *advance()])

    return advance()


def send_next(app: Chervil, job: ClaimedJob, value: Any, stopped: Sequence[str]) -> list[str]:
    """Shows the overrides the unsent steps after a job, now with their input. Returns the ids declined."""
    client, declined = app.client, []
    large_workflows.finish(client.store, workflow_of(job))  # some may be in a chunk that is yet to come
    for record in client.records(sorted(set(client.store.dependants(job.id)).difference(stopped))):
        if not (record and record.links and record.links.parents[-1].parent == job.id):
            continue
        step = request_of(client, record)
        if not step.options.is_unsent or record.state in ENDED:
            continue
        at = step.options.input_at or 0
        args = (*step.args[:at], value, *step.args[at:])
        shown = {"task_id": record.id, "headers": step.headers or {}, **step.properties}
        if (call := pass_through(app, Call(record.name, args, step.kwargs, shown))) is None:
            declined.append(record.id)
            continue
        changed = [name for name, each in call.options.items() if each != shown.get(name)]
        if changed or call.name != record.name or list(call.args[at : at + 1]) != [value]:
            raise InvalidOption(
                f"An override of apply_async or send_task reads the input of {record.name}, and so cannot "
                f"change its {', '.join(changed) or 'input'}, since the step is already stored. Use .si()."
            )
        if (tuple(call.args), call.kwargs) != (args, step.kwargs):
            amend(client, record, (*call.args[:at], *call.args[at + 1 :]), call.kwargs)
    return declined


def amend(client: Backend, record: JobRecord, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Gives a stored step other arguments."""
    context = context_of(record)
    payload = client.codec.seal((args, kwargs), context, *client.codec.format_of(record.payload or b""))
    client.change([record.id], Amend(payload=payload))


class _InputNeeded(InvalidOption):
    """An override has read a `_PreviousResult`."""


class _PreviousResult:
    """Stands for a step's input among its arguments. An override that reads it is called again later."""

    def __init__(self, step: Step) -> None:
        self._task, self._step_id = step.task, step.id

    def _refuse(self, *_: object) -> NoReturn:
        raise _InputNeeded(
            f"An override of apply_async or send_task reads the argument that {self._task} gets "
            "from a group or a failure, which is not known when a workflow is stored. "
            "Use .si(), or put a step between them."
        )

    __str__ = __getitem__ = __iter__ = __len__ = __int__ = __json__ = _refuse

    def __repr__(self) -> str:
        """Differs from step to step, so that no two seem to be the same call."""
        return f"<the input of step {self._step_id}>"


def _call_for(app: Chervil, step: Step) -> Call:
    options = step.options | {"task_id": step.id}
    return Call(
        step.task, (*[_PreviousResult(step)] * input_count(app, step), *step.args), step.kwargs, options
    )


def _changed(step: Step, call: Call) -> Step:
    step.task, step.kwargs = call.name, dict(call.kwargs)
    step.args = tuple(each for each in call.args if type(each) is not _PreviousResult)
    step.options = {key: value for key, value in call.options.items() if key not in ("task_id", "producer")}
    at = next((index for index, each in enumerate(call.args) if type(each) is _PreviousResult), None)
    if at is None:
        step.place.pop("input", None)
    elif at:
        step.place["input_at"] = at
    return step
