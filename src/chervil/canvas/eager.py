"""Runs a compiled workflow in its caller, by the rules that a store applies to edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from chervil import states
from chervil.app import eager
from chervil.app.request import Request
from chervil.app.results import EagerResult
from chervil.canvas import inputs
from chervil.canvas.builtin import find_task
from chervil.canvas.compiler import Step, compile_canvas, compile_onto
from chervil.canvas.inputs import Ended
from chervil.canvas.signatures import Signature
from chervil.canvas.submit import results_of
from chervil.client.options import JobOptions
from chervil.client.plan import new_id
from chervil.client.status import Status
from chervil.exceptions import TaskRevokedError
from chervil.store.records import Edge, When

_current: ContextVar[_Run] = ContextVar("eager_workflow")


def run(canvas: Signature) -> Any:
    graph, progress = compile_canvas(canvas), _Run(canvas)
    progress.run_all(list(graph.steps.values()))
    throw = canvas.options.get("throw")
    if progress.errors and (canvas.app.conf.task_eager_propagates if throw is None else throw):
        raise progress.errors[0]
    return results_of(canvas.app, graph, progress.result)


def run_as(canvas: Signature, request: Request) -> EagerResult:
    """Runs a replacement, and gives its value as one result."""
    progress = _Run(canvas)
    progress.late_members = _current.get(progress).late_members
    return progress.result(progress.run_for(canvas, request))


def add_to_chord(canvas: Signature, request: Request, body_id: str) -> EagerResult:
    progress = _current.get()
    member_id = progress.run_for(canvas, request)
    progress.late_members[body_id].append(progress.ended[member_id])
    return progress.result(member_id)


class _Run:
    def __init__(self, canvas: Signature) -> None:
        self._app = canvas.app
        self.ended: dict[str, Ended] = {}
        self._averted: set[str] = set()
        self._root_id: str | None = None
        self.errors: list[BaseException] = []
        self.late_members: dict[str, list[Ended]] = defaultdict(list)

    def run_all(self, steps: Sequence[Step]) -> None:
        token = _current.set(self)
        try:
            for step in steps:
                self._root_id = self._root_id or step.id
                for late in self.late_members.pop(step.id, ()):
                    self.ended[late.id] = late
                    step.parents += (Edge(late.id, step.parents[0].when),)
                self._run(step)
        finally:
            _current.reset(token)

    def run_for(self, canvas: Signature, request: Request) -> str:
        """Runs what a task has added, and returns the id of a step that has its value."""
        graph, last = compile_onto(canvas, new_id, new_id())
        graph.descend_from(request)
        self.run_all([*graph.steps.values(), last])
        return last.id

    def result(self, step_id: str) -> EagerResult:
        status = self.ended[step_id].status
        return EagerResult(step_id, status.value, status.state, status.traceback, self._app)

    def _run(self, step: Step) -> None:
        request = Request(step.task, step.id, step.args, step.kwargs, options=JobOptions(**step.place))
        status, cause = self._prevented(step) or (self._perform(step, request), None)
        self.ended[step.id] = Ended(step.id, step.task, step.parents, status, cause, lambda: request)

    def _prevented(self, step: Step) -> tuple[Status, str] | None:
        for edge in step.parents:
            parent = self.ended[edge.parent]
            has_failed = parent.status.state in states.PROPAGATE_STATES
            if parent.id in self._averted or (edge.when is When.FAILURE and not has_failed):
                self._averted.add(step.id)
                return Status(states.REVOKED, TaskRevokedError("revoked")), parent.id
            if edge.when is When.SUCCESS and has_failed:
                return parent.status, parent.cause or parent.id
        return None

    def _perform(self, step: Step, request: Request) -> Status:
        task, options = find_task(self._app, step.task), step.options | {"task_id": step.id, "throw": False}
        is_as_sent = self._app.is_eager
        if is_as_sent:
            args, kwargs = eager.round_trip(task, step.args, step.kwargs, options)
            request.update(args=args, kwargs=kwargs)
        args = request.args
        if request.options.reads_parents:
            try:
                args = inputs.arguments(task, request, step.parents, lambda ids: [self.ended[i] for i in ids])
            except TaskRevokedError as unneeded:
                return Status(states.REVOKED, unneeded)
        result = eager.run(task, args, request.kwargs, options, {"root_id": self._root_id, **step.place})
        value = result.result
        if result.failed():
            self.errors.append(value)
        elif is_as_sent and result.successful():
            [value], _ = eager.round_trip(task, [value], {}, options)
        return Status(result.state, value, result.traceback)
