"""A workflow of any size: its counts by state, where its failures began, and steps enough to draw."""

from __future__ import annotations

from collections import Counter
from itertools import islice

from msgspec import Struct, structs

from chervil.app import Chervil
from chervil.canvas.workflow import origin_of
from chervil.client.actions import Action, edges_of
from chervil.client.options import name_of
from chervil.operations import census
from chervil.operations.display import RecordDecoder
from chervil.operations.find import Filter, Scan
from chervil.operations.jobs import JobSummary, describe_job, summarise
from chervil.store.records import UNSTARTED, Edge, JobRecord, State

MAX_STEPS = 1_000
MAX_LISTED = 20  # failures, and likewise parked steps

_LEAST_STEPS = 8
_MOST_EXPLAINED = 5
_WORST_FIRST = (
    *(State.FAILED, State.CANCELLED, State.ACTIVE, State.WAITING),
    *(State.DELAYED, State.BLOCKED, State.COMPLETED),
)


class Step(Struct, frozen=True):
    id: str
    name: str
    state: State
    parents: tuple[Edge, ...]
    count: int = 1  # in a large workflow, it stands for this many like steps
    never_ran: bool = False  # it was ended before it could start


class WorkflowSteps(Struct):
    steps: list[Step]  # in the order in which they were added
    is_whole: bool  # whether `steps` lists every step by itself
    counts: dict[State, int] = {}  # of all its steps, failures first
    failures: list[JobSummary] = []  # the first of the steps at which a failure began
    parked: list[JobSummary] = []  # the first of the steps that sleep or wait for a signal
    can_resume: bool = False  # whether a retry would bring back cancelled steps
    is_counted: bool = True  # otherwise the counting goes on: ask again
    age: float = 0.0  # in seconds, if it was counted earlier


def workflow_steps(app: Chervil, workflow_id: str, seconds: float | None = None) -> WorkflowSteps:
    """Reads a workflow, and waits about `seconds` for that. `math.inf` waits for the end."""
    counted = census.take(
        app, (WorkflowSteps, workflow_id), lambda: _Reading(app).count(workflow_id), seconds, _LEAST_STEPS
    )
    found = counted.value
    return structs.replace(
        found, is_whole=found.is_whole and counted.is_whole, is_counted=counted.is_whole, age=counted.age
    )


def waits_of(app: Chervil, found: WorkflowSteps) -> list[tuple[JobSummary, str]]:
    """The parked steps, and the first few that something other than an earlier step holds up, with why."""
    waits = [(job, job.parking or "") for job in found.parked]
    parked = {job.id for job in found.parked}
    live = {step.id for step in found.steps if step.state in (*UNSTARTED, State.ACTIVE)}
    held = [
        step.id
        for step in found.steps
        if step.state in UNSTARTED
        and step.id not in parked
        and live.isdisjoint(edge.parent for edge in step.parents)
    ]
    for step_id in held[:_MOST_EXPLAINED]:
        if (job := describe_job(app, step_id)) and job.held_by:
            waits.append((job, job.held_by))
    return waits


def no_such_workflow(app: Chervil, workflow_id: str) -> str:
    """Says why `workflow_steps` found nothing."""
    reason = (
        "That job is not part of one." if app.client.records([workflow_id])[0] else "It may have expired."
    )
    return f"There is no workflow {workflow_id!r:.100}. {reason}"


def is_workflow(app: Chervil, job_or_workflow_id: str) -> bool:
    """Whether this is a workflow's own id, which one of its steps may have too."""
    [record] = app.client.records([job_or_workflow_id])
    if record is not None:
        return bool(record.links and record.links.workflow == record.id)
    return bool(app.client.store.in_use("workflow", [app.workflow(job_or_workflow_id).stored_id]))


def _step(record: JobRecord) -> Step:
    never_ran = record.state in Action.RETRY.states and bool(record.cause or record.started_at is None)
    return Step(record.id, name_of(record), record.state, edges_of(record), never_ran=never_ran)


class _Reading:
    def __init__(self, app: Chervil) -> None:
        self._app = app
        self._counts: Counter[State] = Counter()
        self._can_resume = False
        self._failures: list[JobSummary] = []
        self._parked: list[JobSummary] = []
        self._first: list[tuple[float, str, Step]] = []
        # Steps with the same name, state and parents are folded into the first of them.
        self._folded: dict[tuple[str, State, bool, frozenset[Edge]], Step] = {}
        self._sizes: Counter[str] = Counter()
        self._folded_into: dict[str, str] = {}

    def count(self, workflow_id: str) -> census.Count[WorkflowSteps]:
        scan = Scan(self._app, Filter(workflow=workflow_id))
        while not scan.is_done:
            for record in scan.step():
                self._note(record)
            yield self._result

    def _note(self, record: JobRecord) -> None:
        step = _step(record)
        self._counts[step.state] += 1
        if step.state is State.FAILED and not record.cause and len(self._failures) < MAX_LISTED:
            self._failures.append(summarise(RecordDecoder.of(self._app), record))
        if record.awaits and len(self._parked) < MAX_LISTED:
            self._parked.append(summarise(RecordDecoder.of(self._app), record))
        self._can_resume |= step.state is State.CANCELLED and origin_of(record) is not None
        if len(self._first) <= MAX_STEPS:
            self._first.append((record.created_at, step.id, step))
        parents = self._fold(step.parents)
        key = (step.name, step.state, step.never_ran, frozenset(parents))
        if key not in self._folded:
            self._folded[key] = structs.replace(step, parents=parents)
        first = self._folded_into[step.id] = self._folded[key].id
        self._sizes[first] += 1

    def _fold(self, edges: tuple[Edge, ...]) -> tuple[Edge, ...]:
        pairs = dict.fromkeys((self._folded_into.get(edge.parent, edge.parent), edge.when) for edge in edges)
        return tuple(Edge(*pair) for pair in pairs)

    def _result(self) -> WorkflowSteps:
        counts = {state: self._counts[state] for state in _WORST_FIRST if self._counts[state]}
        if is_whole := len(self._first) <= MAX_STEPS:
            steps = [step for *_, step in sorted(self._first)]
        else:
            folded = islice(self._folded.values(), MAX_STEPS)
            steps = [structs.replace(step, count=self._sizes[step.id]) for step in folded]
        return WorkflowSteps(steps, is_whole, counts, self._failures[:], self._parked[:], self._can_resume)
