"""A workflow's steps as plain data."""

from __future__ import annotations

from msgspec import Struct

from chervil import units
from chervil.app import Chervil
from chervil.store.records import MAX_BATCH_JOBS, Edge, Query, State


class Step(Struct, frozen=True):
    id: str
    name: str
    state: State
    parents: tuple[Edge, ...]


class WorkflowSteps(Struct):
    steps: list[Step]  # in the order in which they were added
    is_whole: bool  # a huge workflow is cut short


def workflow_steps(app: Chervil, workflow_id: str) -> WorkflowSteps:
    page = app.client.store.find(Query(workflow=units.name("A workflow's id", workflow_id)), MAX_BATCH_JOBS)
    records = sorted(page.jobs, key=lambda job: (job.created_at, job.id))
    steps = [Step(job.id, job.name, job.state, job.links.parents if job.links else ()) for job in records]
    return WorkflowSteps(steps, page.cursor is None)
