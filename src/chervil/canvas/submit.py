"""The way from a signature to stored jobs, and to the results that stand for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from chervil.app.request import note_children
from chervil.app.result_sets import GroupResult
from chervil.app.results import AsyncResult
from chervil.canvas.builtin import BUILT_IN
from chervil.canvas.compiler import PLUMBING, Graph, Node, Step, compile_canvas
from chervil.canvas.gather import gather
from chervil.canvas.inputs import own_arguments
from chervil.canvas.primitives import MAPS, chunks, is_empty_chain
from chervil.canvas.signatures import Signature
from chervil.canvas.unique import UNIQUE_OPTIONS, Holder, add_unique, read_unique
from chervil.canvas.workflow import group_tag
from chervil.client.kombu_errors import as_in_kombu
from chervil.client.options import JobOptions, shared_options
from chervil.client.plan import Plan, keeps_results, new_id
from chervil.client.store_backend import check_rerun, taken_id_error
from chervil.client.sync_async import AWAITED
from chervil.exceptions import ChervilError, InvalidOption
from chervil.store.records import ENDED, Edge, Links, NewJob

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.broker.broker import Broker

Adapt = Callable[[NewJob], NewJob]

_NOT_UNIQUE: dict[str, Any] = dict.fromkeys(UNIQUE_OPTIONS)


def send(canvas: Signature) -> Any:
    app = canvas.app
    if is_task_call(canvas):
        call = canvas.args, canvas.keywords
        if task := app.tasks.get(canvas.task):
            return task.apply_async(*call, **canvas.options)
        return app.send_task(canvas.task, *call, **canvas.options)
    if is_empty_chain(canvas):
        return None
    try:
        return canvas.apply() if app.is_eager else app.client.submit(Submission(canvas))
    except ChervilError as error:
        as_in_kombu(app.conf, error)
        raise


async def asend(canvas: Signature) -> Any:
    app = canvas.app
    if is_task_call(canvas):
        call = canvas.args, canvas.keywords
        if task := app.tasks.get(canvas.task):
            return await task.aapply_async(*call, **canvas.options)
        return await app.asend_task(canvas.task, *call, **canvas.options)
    if is_empty_chain(canvas):
        return None
    if app.is_eager:
        return await AWAITED.run(canvas.apply)
    return await app.client.asubmit(Submission(canvas))


class Submission:
    """A workflow, which its backend has stored as records or published as messages."""

    def __init__(self, canvas: Signature) -> None:
        self._canvas = canvas
        self._app = canvas.app
        self.connection = canvas.options.get("connection")

    def store(self) -> Any:
        app, unique = self._app, read_unique(self._canvas.options)
        graph = compile_canvas(self._canvas.clone(**_NOT_UNIQUE) if unique else self._canvas)
        jobs = self._jobs(graph)
        if unique and jobs and not _first_live(app, graph):
            if isinstance(added := add_unique(app.client, graph, jobs, unique), Holder):
                return added.result(app)
            return self._sent(graph, jobs, _first_refused(added))
        if self.connection is not None:
            return self._sent(graph, jobs, _first_refused(app.client.add(jobs, self.connection)))
        # Found out later, a taken id would leave the other steps stored and tied to a stranger.
        return self._sent(graph, jobs, _first_live(app, graph) or _first_refused(app.client.add_whole(jobs)))

    async def store_in_transaction(self) -> Any:
        read_unique(self._canvas.options)  # which refuses one
        graph = compile_canvas(self._canvas)
        jobs = self._jobs(graph)
        return self._sent(graph, jobs, _first_refused(await self._app.client.aadd(jobs, self.connection)))

    def publish(self, broker: Broker) -> Any:
        from chervil.canvas import messages

        return messages.send(self._canvas, broker)

    def _jobs(self, graph: Graph) -> list[NewJob]:
        """A `task_id` may have been used before, so it does not name the workflow in the store."""
        result = graph.result
        if result.id not in graph.given_ids:
            return build_jobs(self._app, graph, result.id)
        jobs = build_jobs(self._app, graph, new_id())
        if result.members is not None and jobs and (links := jobs[0].links):
            jobs[0].links = replace(links, tags=(*links.tags, group_tag(result.id)))
        return jobs

    def _sent(self, graph: Graph, jobs: list[NewJob], taken: str | None) -> Any:
        if taken is not None:
            raise taken_id_error(taken)
        ignored = not keeps_results(self._app.conf)
        stored = {job.id for job in jobs} if self.connection is None else set()

        def result_for(step_id: str) -> AsyncResult:
            result: AsyncResult = AsyncResult(step_id, self._app)
            result.was_stored, result.ignored = step_id in stored, ignored
            return result

        if self._canvas.options.get("add_to_parent", True):
            note_children(step.id for step in graph.steps.values() if not step.parents)
        return results_of(self._app, graph, result_for)


def preview(canvas: Signature) -> Any:
    if is_empty_chain(canvas):
        return None
    app = canvas.app
    return results_of(app, compile_canvas(canvas), lambda step_id: AsyncResult(step_id, app))


def results_of(app: Chervil, graph: Graph, result_for: Callable[[str], AsyncResult]) -> Any:
    made: dict[Node, Any] = {}
    names = {step.id: step.task for step in graph.steps.values()}
    for node in graph.nodes:
        if node.members is None:
            made[node] = result_for(node.id)
            made[node]._task_name = names.get(node.id)
        else:
            made[node] = GroupResult(node.id, [made[member] for member in node.members], app=app)
        if node.parent is not None:
            made[node].parent = made[node.parent]
    return made[graph.result]


def build_jobs(
    app: Chervil, graph: Graph, workflow: str, home: str | None = None, adapt: Adapt | None = None
) -> list[NewJob]:
    """Builds all before any is sent, and leaves out the steps that an override of sending holds back.

    `home` is a queue for built-in steps that have no neighbour. `adapt` has the last word on each job.
    """

    def build(steps: Sequence[Step]) -> list[NewJob]:
        jobs = _build(app, steps, workflow, home)
        return list(map(adapt, jobs)) if adapt else jobs

    return build(gather(app, graph, lambda late: app.client.add_whole(build(late))))


def _build(app: Chervil, steps: Sequence[Step], workflow: str, home: str | None) -> list[NewJob]:
    plans = {step.id: _plan(app, step) for step in steps if step.task not in PLUMBING}
    home = home or next((plan.queue for plan, _ in plans.values()), None)
    jobs: dict[str, NewJob] = {}
    codec, unlinked = app.client.codec, Links(workflow=workflow)
    for step in steps:
        if step.task in PLUMBING:
            near = jobs.get(step.parents[0].parent) if step.parents else None
            plan, options = _plan(
                app, replace(step, options={"queue": near.queue if near else home} | step.options)
            )
            plan = replace(plan, priority=near.priority) if near else plan
        else:
            plan, options = plans[step.id]
        place = {**step.place, "root_id": options.root_id or step.place["root_id"]}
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
        raise InvalidOption("A step of a workflow cannot have a unique_key. Give it to the whole workflow.")
    own = {edge.parent for edge in parents}  # a parent fires once, however often it is named
    others = (edge for edge in given.parents if edge.parent not in own)
    return replace(given, parents=(*others, *parents), workflow=workflow)


def _plan(app: Chervil, step: Step) -> tuple[Plan, JobOptions]:
    name, options = step.task, step.options
    if "input" not in step.place and (task := app.tasks.get(name)):
        task._check(*step.args, **step.kwargs)
    args, kwargs = own_arguments(app, step)
    step.args, step.kwargs = tuple(args), dict(kwargs)
    if name in MAPS:  # a map goes wherever the task that it calls would
        name, options = step.kwargs["task"]["task"], step.kwargs["task"]["options"] | options
    sender = app.sender_for(name)
    plan = sender.plan(step.args, step.kwargs, options)
    if plan.keep == 0:  # a workflow is kept as a unit
        plan = sender.plan(step.args, step.kwargs, options | {"ignore_result": False})
    assert isinstance(plan, Plan)
    return plan if name == step.task else replace(plan, name=step.task), shared_options(plan.options)


def is_task_call(canvas: Signature) -> bool:
    """Whether it calls one task of the application's, though perhaps with callbacks."""
    return canvas.subtask_type is None and not (canvas.task in BUILT_IN or isinstance(canvas, chunks))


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
