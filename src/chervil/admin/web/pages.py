"""The pages that only read. Each runs on a thread, and asks the store a bounded amount."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from chervil import operations
from chervil.admin.web import charts
from chervil.admin.web.charts import lay_out
from chervil.admin.web.render import link, render
from chervil.admin.web.site import Refusal, no_such_job, site_of
from chervil.exceptions import InvalidOption
from chervil.operations import Action, Filter, QueueSummary
from chervil.operations.find import workflow_steps
from chervil.operations.history import history
from chervil.operations.metrics import store_metrics
from chervil.store.records import State
from chervil.telemetry.series import CONTENT_TYPE

PERIODS = {"15m": 900, "1h": 3_600, "6h": 21_600, "24h": 86_400}


class Total(NamedTuple):
    number: int
    is_capped: bool


def read_filter(fields: Mapping[str, str]) -> Filter:
    try:
        return msgspec.convert({name: fields.get(name) or None for name in Filter.__struct_fields__}, Filter)
    except msgspec.ValidationError as error:
        raise InvalidOption(f"state takes one of {', '.join(State)}.") from error


def filter_fields(wanted: Filter) -> dict[str, str]:
    return {name: str(value) for name, value in msgspec.structs.asdict(wanted).items() if value is not None}


def overview(request: Request) -> Response:
    app, queue = site_of(request).app, request.query_params.get("queue") or None
    period = request.query_params.get("period", "15m")
    if period not in PERIODS:
        raise InvalidOption(f"period takes one of {', '.join(PERIODS)}.")
    summaries = operations.queue_summaries(app, queue)
    return render(
        request,
        "overview.html",
        queue=queue,
        queues=summaries,
        totals=_totals(summaries),
        periods=PERIODS,
        period=period,
        charts=charts.draw(history(app, PERIODS[period], queue)),
    )


def queues(request: Request) -> Response:
    return render(request, "queues.html", queues=operations.queue_summaries(site_of(request).app))


def jobs(request: Request) -> Response:
    app, wanted = site_of(request).app, read_filter(request.query_params)
    found = operations.search(app, wanted, cursor=request.query_params.get("cursor"))
    if (pasted := (wanted.text or "").strip()) and app.job(pasted):
        return RedirectResponse(link("job", id=pasted), 303)
    summaries = operations.queue_summaries(app)
    return render(
        request,
        "jobs.html",
        wanted=wanted,
        fields=filter_fields(wanted),
        found=found,
        actions=[each for each in Action if wanted.state in (None, *each.states)],
        queue_names=sorted({each.name for each in summaries} | {wanted.queue or ""} - {""}),
        totals=_totals([each for each in summaries if wanted.queue in (None, each.name)]),
    )


def job(request: Request) -> Response:
    job_id = request.query_params.get("id", "")
    if (detail := operations.describe_job(site_of(request).app, job_id)) is None:
        raise no_such_job(job_id)
    return render(request, "job.html", job=detail)


def workflow(request: Request) -> Response:
    workflow_id = request.query_params.get("id", "")
    found = workflow_steps(site_of(request).app, workflow_id)
    if not found.steps:
        raise Refusal(404, f"There is no workflow {workflow_id!r:.100}. It may have expired.")
    return render(request, "workflow.html", id=workflow_id, found=found, graph=lay_out(found.steps))


def dead(request: Request) -> Response:
    queue = request.query_params.get("queue") or None
    return render(
        request, "dead.html", queue=queue, dead=operations.dead_letters(site_of(request).app, queue)
    )


def workers(request: Request) -> Response:
    return render(request, "workers.html", workers=operations.workers(site_of(request).app))


def schedules(request: Request) -> Response:
    return render(request, "schedules.html", schedules=operations.schedules(site_of(request).app))


def metrics(request: Request) -> Response:
    return Response(store_metrics(site_of(request).app), media_type=CONTENT_TYPE)


def _totals(summaries: Sequence[QueueSummary]) -> dict[State, Total]:
    return {
        state: Total(
            sum(each.counts[state] for each in summaries), any(state in each.capped for each in summaries)
        )
        for state in State
    }


ROUTES = [
    Route("/", overview),
    *(
        Route(f"/{page.__name__}", page)
        for page in (queues, jobs, job, workflow, dead, workers, schedules, metrics)
    ),
]
