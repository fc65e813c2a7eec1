"""How a running job adds to its workflow: `Task.replace` and `Task.add_to_chord`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Any
from uuid import NAMESPACE_OID, uuid5

from msgspec.structs import replace as changed

from chervil.canvas import eager, turns
from chervil.canvas.compiling import compile_onto
from chervil.canvas.graph import COLLECT, Graph
from chervil.canvas.sending import build_jobs
from chervil.canvas.signatures import Signature
from chervil.client import staging
from chervil.client.actions import workflow_of
from chervil.client.options import JobOptions, payload_context
from chervil.common import units
from chervil.exceptions import InvalidOption, KeyDeadlock, TaskRevokedError
from chervil.result import AsyncResult
from chervil.running.request import Request
from chervil.store.changes import AddParent, Delete
from chervil.store.records import ENDED, ClaimedJob, Edge, NewJob, Notice, Rewrite, State

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.task import Task

# A job outside any workflow keeps its replacement's results only once its own outcome has been stored.
_LEAST_KEEP_SECONDS = 86_400.0
_LIVE = tuple(state for state in State if state not in ENDED)


def replace(task: Task, request: Request, job: ClaimedJob, canvas: Signature) -> Rewrite:
    """Stores the replacement, and returns what turns the job into a step that forwards its value."""
    options = request.options
    if canvas.id == job.id:  # which the job keeps anyway
        canvas = canvas.clone(task_id=None)
    graph, last = compile_onto(canvas, _derived_ids(job, "replace"), job.id)
    if job.id in graph.steps:
        raise InvalidOption(f"A step of the replacement has the id of job {job.id}. Leave its task_id out.")
    held = turns.with_own_turn(job, options.turns or {}, _derived_ids(job, "turn")()) or None
    _store(task.app, job, _steps(task.app, request, job, graph, replaces=job.id, turns=held), held)
    ignore_result = task.ignore_result if options.ignore_result is None else options.ignore_result
    kept = JobOptions(
        root_id=options.root_id, replaces=options.replaces, ignore_result=ignore_result or None, **last.place
    ).encode()
    payload = task.app.client.codec.seal(
        ((), {}), payload_context(COLLECT, job.id, kept, job.links), task.serializer
    )
    return Rewrite(name=COLLECT, payload=payload, options=kept, parents=last.parents)


def add_to_chord(app: Chervil, request: Request, canvas: Signature) -> AsyncResult[Any]:
    body_id, job = request.options.chord, request.job
    if body_id is None:
        raise InvalidOption("add_to_chord works only in a task that is a member of a chord's header.")
    if job is None:
        return eager.add_to_chord(canvas, request, body_id)
    request.chord_additions += 1
    next_id = _derived_ids(job, f"chord {request.chord_additions}")
    graph, last = compile_onto(canvas, next_id, next_id())
    if graph.result.members is None:
        last = graph.steps[graph.result.id]
    graph.steps[last.id] = last
    replaces, held = request.options.replaces, request.options.turns
    steps = _steps(app, request, job, graph, replaces=replaces, turns=held)
    turns.refuse_deadlock(app.client, steps, held or {})
    app.client.add_whole(steps)
    staging.finish(app.client.store, workflow_of(job))  # the body may be in a chunk that is yet to come
    [body] = app.client.records([body_id])
    if body and body.links:
        app.client.change([body_id], AddParent(Edge(last.id, body.links.parents[-1].when)))
    return AsyncResult(last.id, app)


def _steps(app: Chervil, request: Request, job: ClaimedJob, graph: Graph, **place: Any) -> list[NewJob]:
    graph.descend_from(request)
    for step in graph.steps.values():
        step.place |= place
    least_keep = 0.0 if job.links and job.links.workflow else _LEAST_KEEP_SECONDS
    return [
        turns.in_its_turn(changed(step, rerun=False, keep=max(step.keep, least_keep)), place["turns"] or {})
        for step in build_jobs(app, graph, workflow_of(job), job.queue)
    ]


def _store(app: Chervil, job: ClaimedJob, steps: list[NewJob], held: turns.Turns | None) -> None:
    """Looks again afterwards, since a cancel or a rival that came meanwhile cannot have seen the steps."""
    client = app.client

    def check(are_stored: bool) -> None:
        lease = units.seconds("worker_lease", app.conf.worker_lease)
        if client.store.renew({job.id: job.token}, lease).get(job.id) in (Notice.CANCEL, Notice.TERMINATE):
            raise TaskRevokedError("revoked")
        turns.refuse_deadlock(client, steps, held or {}, are_stored)

    check(are_stored=False)
    client.add_whole(steps)
    try:
        check(are_stored=True)
    except (TaskRevokedError, KeyDeadlock):
        client.change([step.id for step in reversed(steps)], Delete(_LIVE))
        raise


def _derived_ids(job: ClaimedJob, purpose: str) -> Callable[[], str]:
    """A job that runs again after a crash gets the same ids, and so adds nothing twice."""
    numbers = count()
    seed = f"{job.id} {job.created_at:.3f} {job.retries} {purpose}"
    return lambda: str(uuid5(NAMESPACE_OID, f"{seed} {next(numbers)}"))
