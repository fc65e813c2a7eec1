"""The pages and forms for workers, for the tasks that they have run, and for a running job's stack."""

from __future__ import annotations

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from chervil import operations
from chervil.admin.web.access import Refusal, no_such_job, site_of
from chervil.admin.web.pages import PERIODS, back_to, form_route, read_period, render
from chervil.exceptions import WorkerUnreachable
from chervil.operations.fleet import (
    Order,
    WorkerDetail,
    describe_worker,
    job_stack,
    no_such_worker,
    order_worker,
)
from chervil.operations.tasks import task_summaries
from chervil.utils import units


def workers(request: Request) -> Response:
    return render(request, "workers.html", workers=operations.workers(site_of(request).app))


def worker(request: Request) -> Response:
    return render(request, "worker.html", detail=find_worker(request, request.query_params.get("id", "")))


def tasks(request: Request) -> Response:
    query = request.query_params
    period, order, queue = read_period(request), query.get("order", "failed"), query.get("queue") or None
    found = task_summaries(site_of(request).app, PERIODS[period], queue, order, wait=None)
    return render(
        request, "tasks.html", found=found, periods=PERIODS, period=period, order=order, queue=queue
    )


def stack(request: Request) -> Response:
    """It changes nothing, so a reload may ask again. But it sends a command, as only an action may."""
    site, job_id = site_of(request), request.query_params.get("id", "")
    site.check_writable()
    if (job := site.app.job(job_id)) is None:
        raise no_such_job(job_id)
    try:
        return render(request, "stack.html", job=job, stack=job_stack(site.app, job.record))
    except WorkerUnreachable as error:
        return render(request, "stack.html", 409, job=job, stack=None, problem=str(error))


def order(request: Request, form: QueryParams) -> Response:
    given = units.member("order", form.get("order"), Order)
    found = find_worker(request, form.get("id", "")).worker
    order_worker(site_of(request).app, found, given)
    return back_to("workers" if given is Order.STOP else form.get("back", ""), done=given)


def find_worker(request: Request, name: str) -> WorkerDetail:
    if (detail := describe_worker(site_of(request).app, name)) is None:
        raise Refusal(404, no_such_worker(name))
    return detail


ROUTES = [
    *(Route(f"/{page.__name__}", page) for page in (workers, worker, tasks, stack)),
    form_route("/worker", order),
]
