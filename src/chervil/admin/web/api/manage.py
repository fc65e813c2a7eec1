"""What the dashboard shows and does, for scripts. Secrets are hidden, as on its pages."""

from __future__ import annotations

from msgspec import UNSET, structs
from starlette.requests import Request

from chervil import operations
from chervil.admin.web.api import schemas
from chervil.admin.web.api.endpoints import Api
from chervil.admin.web.site import Refusal, no_such_job, site_of
from chervil.beat.registry import ScheduleInfo
from chervil.client.streams import amend_queue
from chervil.client.worker_registry import WorkerInfo
from chervil.exceptions import InvalidOption
from chervil.operations import Action, DeadLetters, Filter, Found, JobDetail, Progress, QueueSummary
from chervil.operations.actions import apply_for_a_while
from chervil.operations.find import WorkflowSteps, workflow_steps
from chervil.utils import units

api = Api()


@api("GET", "/queues", only_reads=True)
def list_queues(request: Request) -> list[QueueSummary]:
    """List every queue that has a job, a limit or a worker."""
    return operations.queue_summaries(site_of(request).app)


@api("GET", "/queues/{queue}", only_reads=True)
def get_queue(request: Request, queue: str) -> QueueSummary:
    """Get a queue's counts, limits and workers."""
    return operations.queue_summaries(site_of(request).app, queue)[0]


@api("PATCH", "/queues/{queue}")
def set_queue(request: Request, queue: str, body: schemas.QueueSettings) -> QueueSummary:
    """Pause or resume a queue, or set its limits, which hold across all workers."""
    changes = {name: value for name, value in structs.asdict(body).items() if value is not UNSET}
    if "rate" in changes:
        changes["rate"] = units.per_second("rate", body.rate)
    amend_queue(site_of(request).app.client.store, site_of(request).queue(queue).name, **changes)
    return get_queue(request, queue)


@api("GET", "/jobs", only_reads=True)
def search_jobs(request: Request, query: schemas.Search) -> Found:
    """Search for a short time. While `cursor` is not null there may be more, even after an empty page."""
    wanted = Filter(**{name: getattr(query, name) for name in Filter.__struct_fields__})
    return operations.search(site_of(request).app, wanted, query.limit, query.cursor)


@api("GET", "/jobs/{id}", only_reads=True)
def get_job(request: Request, id: str) -> JobDetail:
    """Describe a job, with its attempts, its log and what holds it up."""
    if (detail := operations.describe_job(site_of(request).app, id)) is None:
        raise no_such_job(id)
    return detail


@api("POST", "/actions/{action}")
def act_on_jobs(request: Request, action: Action, body: schemas.Selection) -> Progress:
    """Retry, cancel, promote or delete jobs. With a filter, repeat with each `cursor` until it is null."""
    app = site_of(request).app
    if body.ids is not None and body.filter is None:
        return Progress(len(operations.apply(app, action, body.ids, body.terminate)), None)
    if body.filter is not None and body.ids is None:
        return apply_for_a_while(app, action, body.filter, body.cursor, body.terminate)
    raise InvalidOption("Give either ids or a filter.")


@api("GET", "/workflows/{id}", only_reads=True)
def get_workflow(request: Request, id: str) -> WorkflowSteps:
    """List a workflow's steps and what each waits for."""
    return workflow_steps(site_of(request).app, id)


@api("GET", "/dead-letters", only_reads=True)
def group_dead_letters(request: Request, query: schemas.OfQueue) -> DeadLetters:
    """Group the latest dead letters by their error."""
    return operations.dead_letters(site_of(request).app, query.queue)


@api("GET", "/workers", only_reads=True)
def list_workers(request: Request) -> list[WorkerInfo]:
    """List the workers that are alive."""
    return operations.workers(site_of(request).app)


@api("GET", "/schedules", only_reads=True)
def list_schedules(request: Request) -> list[ScheduleInfo]:
    """List the schedules, with those in a scheduler's code."""
    return operations.schedules(site_of(request).app)


@api("PUT", "/schedules/{name}")
def put_schedule(request: Request, name: str, body: schemas.NewSchedule) -> None:
    """Store a schedule, or replace the one of this name."""
    site_of(request).app.add_cron(name, **body.given())


@api("DELETE", "/schedules/{name}")
def delete_schedule(request: Request, name: str) -> None:
    """Remove a schedule. Jobs that it has sent stay."""
    if not site_of(request).app.remove_cron(name):
        raise Refusal(404, f"There is no schedule {name!r:.100}. List them to see their names.")


@api("POST", "/schedules/{name}/run")
def run_schedule(request: Request, name: str) -> schemas.Sent:
    """Have a scheduler send one job now."""
    return schemas.Sent(site_of(request).app.run_cron(name))
