"""A workflow's steps as plain data."""

from __future__ import annotations

from msgspec import Struct

from chervil.app import Chervil
from chervil.operations.searching import Filter, Scan
from chervil.store.records import Edge, JobRecord, State

MAX_STEPS = 1_000


class Step(Struct, frozen=True):
    id: str
    name: str
    state: State
    parents: tuple[Edge, ...]


class WorkflowSteps(Struct):
    steps: list[Step]  # in the order in which they were added
    is_whole: bool  # a huge workflow is cut short


def workflow_steps(app: Chervil, workflow_id: str) -> WorkflowSteps:
    scan = Scan(app, Filter(workflow=workflow_id))
    records: list[JobRecord] = []
    while not scan.is_done and len(records) < MAX_STEPS:
        records += scan.step()
    records.sort(key=lambda job: (job.created_at, job.id))
    steps = [Step(job.id, job.name, job.state, job.links.parents if job.links else ()) for job in records]
    return WorkflowSteps(steps, scan.is_done)
