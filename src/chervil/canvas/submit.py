"""The way from a signature to stored jobs, and to the results that stand for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from chervil.app.producer import Sender
from chervil.app.request import note_children
from chervil.app.result_sets import GroupResult
from chervil.app.results import AsyncResult
from chervil.canvas.builtin import BUILT_IN
from chervil.canvas.compiler import PLUMBING, Graph, Outlet, Step, compile_canvas
from chervil.canvas.primitives import chunks
from chervil.canvas.signatures import CALLBACK_OPTIONS, Signature
from chervil.canvas.workflow import group_tag
from chervil.client.options import JobOptions
from chervil.client.plan import Plan, keeps_results, new_id
from chervil.client.reuse import check_rerun
from chervil.exceptions import DuplicateJob, InvalidOption
from chervil.store.records import ENDED, Edge, Links, NewJob

if TYPE_CHECKING:
    from chervil.app import Chervil

_NEED_A_GRAPH = frozenset({*CALLBACK_OPTIONS, "stamped_headers"})


def send(canvas: Signature) -> Any:
    app = canvas.app
    if is_one_call(canvas):
        call = canvas.args, canvas.keywords
        if task := app.tasks.get(canvas.task):
            return task.apply_async(*call, **canvas.options)
        return app.send_task(canvas.task, *call, **canvas.options)
    if app.is_eager:
        return canvas.apply()
    if app.client.sends_messages:
        from chervil.canvas import messages

        return messages.send(canvas)
    graph = compile_canvas(canvas)
    jobs = _own_jobs(app, graph)
    if (connection := canvas.options.get("connection")) is not None:
        return _sent(app, graph, _first_refused(app.client.add(jobs, connection)), was_stored=False)
    # Found out later, a taken id would leave the other steps stored and tied to a stranger.
    taken = _first_live(app, graph) or _first_refused(app.client.add_whole(jobs))
    return _sent(app, graph, taken, was_stored=True)


async def asend(canvas: Signature) -> Any:
    import asyncio

    app, connection = canvas.app, canvas.options.get("connection")
    if is_one_call(canvas):
        call = canvas.args, canvas.keywords
        if task := app.tasks.get(canvas.task):
            return await task.aapply_async(*call, **canvas.options)
        return await app.asend_task(canvas.task, *call, **canvas.options)
    if connection is None or app.is_eager or app.client.sends_messages:
        return await asyncio.to_thread(send, canvas)
    graph = compile_canvas(canvas)
    refused = await app.client.aadd(_own_jobs(app, graph), connection)
    return _sent(app, graph, _first_refused(refused), was_stored=False)


def preview(canvas: Signature) -> Any:
    app = canvas.app
    return results_of(app, compile_canvas(canvas), lambda step_id: AsyncResult(step_id, app))


def results_of(app: Chervil, graph: Graph, result_for: Callable[[str], AsyncResult]) -> Any:
    made: dict[Outlet, Any] = {}
    for outlet in graph.outlets:
        if outlet.members is None:
            made[outlet] = result_for(outlet.id)
        else:
            made[outlet] = GroupResult(outlet.id, [made[member] for member in outlet.members], app=app)
        if outlet.parent is not None:
            made[outlet].parent = made[outlet.parent]
    return made[graph.result]


def build_jobs(app: Chervil, graph: Graph, workflow: str, home: str | None = None) -> list[NewJob]:
    """All are built before any is sent. `home` is a queue for built-in steps that have no neighbour."""
    planner = _Planner(app)
    steps = graph.steps.values()
    plans = {step.id: planner.plan(step) for step in steps if step.task not in PLUMBING}
    home = home or next((plan.queue for plan, _ in plans.values()), None)
    root_id = next(iter(graph.steps), None)
    jobs: dict[str, NewJob] = {}
    codec, unlinked = app.client.codec, Links(workflow=workflow)
    for step in steps:
        if step.task in PLUMBING:
            near = jobs[step.parents[0].parent] if step.parents else None
            plan, options = planner.plan(
                replace(step, options={"queue": near.queue if near else home} | step.options)
            )
            plan = replace(plan, priority=near.priority) if near else plan
        else:
            plan, options = plans[step.id]
        place = {"root_id": options.root_id or root_id, **step.place}
        if plan.links is None:
            links = Links(step.parents, workflow) if step.parents else unlinked
        else:
            links = _joined(plan.links, step.parents, workflow)
            if plan.links.parents and step.parents:
                place["input_from"] = len(links.parents) - len(step.parents)
        plan = replace(plan, options=replace(options, **place).encode(), links=links)
        jobs[step.id] = plan.job(codec, step.id, step.args, step.kwargs)
    return list(jobs.values())


def _joined(given: Links, parents: tuple[Edge, ...], workflow: str) -> Links:
    """The links that a step's options ask for, followed by its edges in the workflow."""
    if given.unique:
        raise InvalidOption("A step of a workflow cannot have a unique_key. Give the workflow a task_id.")
    own = {edge.parent for edge in parents}  # a parent fires once, however often it is named
    others = (edge for edge in given.parents if edge.parent not in own)
    return replace(given, parents=(*others, *parents), workflow=workflow)


class _Planner:
    """The steps of a wide group mostly share their task and options, and so one plan."""

    def __init__(self, app: Chervil) -> None:
        self._app = app
        self._last: dict[str, tuple[Mapping[str, Any], Plan, JobOptions]] = {}
        self._tasks = app.tasks

    def plan(self, step: Step) -> tuple[Plan, JobOptions]:
        task = self._tasks.get(step.task)
        if task is not None and "input" not in step.place:
            task._checked(step.args, step.kwargs)
        # A map goes wherever the task that it calls would.
        name, options = step.task, step.options
        if name in BUILT_IN and name not in PLUMBING:
            name, options = step.kwargs["task"]["task"], step.kwargs["task"]["options"] | options
            task = self._tasks.get(name)
        last = self._last.get(name)
        if last is None or last[0] != options:
            sender = task.sender if task else Sender(self._app, name, None)
            plan = sender.plan(step.args, step.kwargs, options)
            if plan.ignores_result:  # a workflow is kept as a unit
                plan = sender.plan(step.args, step.kwargs, options | {"ignore_result": False})
            last = options, plan, JobOptions.decode(plan.options)
            if not sender.reads_arguments:
                self._last[name] = last
        return last[1] if name == step.task else replace(last[1], name=step.task), last[2]


def is_one_call(canvas: Signature) -> bool:
    is_built_in = canvas.task in BUILT_IN or isinstance(canvas, chunks)
    return canvas.subtask_type is None and not is_built_in and _NEED_A_GRAPH.isdisjoint(canvas.options)


def _own_jobs(app: Chervil, graph: Graph) -> list[NewJob]:
    """A `task_id` may have been used before, so it does not name the workflow in the store."""
    result = graph.result
    if result.id not in graph.given_ids:
        return build_jobs(app, graph, result.id)
    jobs = build_jobs(app, graph, new_id())
    if result.members is not None and jobs and (links := jobs[0].links):
        jobs[0].links = replace(links, tags=(*links.tags, group_tag(result.id)))
    return jobs


def _first_live(app: Chervil, graph: Graph) -> str | None:
    given, result = list(filter(None, app.client.records(graph.given_ids))), graph.result
    for record in given:
        if step := graph.steps.get(record.id):
            check_rerun(step.task, record)
    if result.members is not None and result.id in graph.given_ids:
        given += [step.record for step in app.workflow(result.id).steps()]
    return next((record.id for record in given if record.state not in ENDED), None)


def _first_refused(refused: Mapping[int, str]) -> str | None:
    return next(iter(refused.values()), None)


def _sent(app: Chervil, graph: Graph, taken: str | None, was_stored: bool) -> Any:
    if taken is not None:
        raise DuplicateJob(f"Job {taken} has not ended. Wait for it, revoke it, or use another task_id.")
    ignored = not keeps_results(app.conf)

    def result_for(step_id: str) -> AsyncResult:
        result: AsyncResult = AsyncResult(step_id, app)
        result.was_stored, result.ignored = was_stored, ignored
        return result

    note_children(step.id for step in graph.steps.values() if not step.parents)
    return results_of(app, graph, result_for)
