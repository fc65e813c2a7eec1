"""The dashboard's pages, the forms behind its buttons, and template rendering.

Each page runs on a thread and asks the store a bounded amount. Each form ends in a redirect, so that a reload
repeats nothing. Every link is relative, so the dashboard works under any prefix.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import json
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from chervil import operations
from chervil.admin.web import charts
from chervil.admin.web.access import Refusal, no_such_job, read_body, site_of
from chervil.client.limits import MAX_COST
from chervil.exceptions import InvalidOption, OperationalError
from chervil.operations import Action, Filter, QueueSummary
from chervil.operations.actions import (
    Effect,
    apply_for_a_while,
    apply_to_workflow,
    effect_of,
    read_json,
    retry_from_step,
    start_cursor,
    value_from,
)
from chervil.operations.find import count_states, exactly
from chervil.operations.history import history
from chervil.operations.limits import chosen_burst
from chervil.operations.overview import NoSuchQueue, check_queue, no_schedules, store_metrics
from chervil.operations.preview import preview
from chervil.operations.workflows import no_such_workflow, waits_of, workflow_steps
from chervil.store.records import State
from chervil.telemetry.series import CONTENT_TYPE
from chervil.utils import units
from chervil.utils.units import compact, duration, relative

PERIODS = {"15m": 900, "1h": 3_600, "6h": 21_600, "24h": 86_400}
_MAX_FORM_BYTES = 256 * 2**10
_PAGE_SIZE = 50
_MOST_CARRIED = 2_000  # characters of ids, in the link that fills a page
# In the order of a job's life.
STATES = (
    *(State.WAITING, State.ACTIVE, State.DELAYED, State.BLOCKED),
    *(State.COMPLETED, State.FAILED, State.CANCELLED),
)
_templates = Environment(
    loader=PackageLoader("chervil.admin.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


class Total(NamedTuple):
    number: int
    is_capped: bool


def read_filter(fields: Mapping[str, str]) -> Filter:
    given = {name: fields.get(name) or None for name in Filter.__struct_fields__}
    given |= {name: fields.get(name, "").strip() or None for name in ("text", "name", "error")}
    try:
        return msgspec.convert(given, Filter)
    except msgspec.ValidationError as error:
        raise InvalidOption(f"state takes one of {', '.join(State)}.") from error


def read_period(request: Request) -> str:
    if (period := request.query_params.get("period", "15m")) not in PERIODS:
        raise InvalidOption(f"period takes one of {', '.join(PERIODS)}.")
    return period


def filter_fields(wanted: Filter) -> dict[str, str]:
    return {name: str(value) for name, value in msgspec.structs.asdict(wanted).items() if value is not None}


def overview(request: Request) -> Response:
    app, queue = site_of(request).app, request.query_params.get("queue") or None
    period = read_period(request)
    check_queue(app, queue)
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
    app = site_of(request).app
    named = operations.list_limits(app, "named")
    return render(request, "queues.html", queues=operations.queue_summaries(app), named=named)


def jobs(request: Request) -> Response:
    app, wanted = site_of(request).app, read_filter(request.query_params)
    if wanted.text and app.job(wanted.text):
        return RedirectResponse(link("job", id=wanted.text), 303)
    shown = [each for each in request.query_params.get("shown", "").split("\n") if each]
    found = operations.search(app, wanted, _PAGE_SIZE, request.query_params.get("cursor"), shown=shown)
    carried, problem = "\n".join(each.id for each in found.jobs), None
    try:
        check_queue(app, None if found.jobs else wanted.queue)
    except NoSuchQueue as error:
        problem = str(error)
    if wanted == Filter(state=wanted.state, queue=wanted.queue):
        totals, age = _totals(operations.queue_summaries(app, wanted.queue)), 0.0
    else:
        counts, is_whole, age = count_states(app, wanted)
        totals = {state: Total(counts.get(state, 0), not is_whole) for state in State}
    return render(
        request,
        "jobs.html",
        wanted=wanted,
        fields=filter_fields(wanted),
        found=found,
        actions=[each for each in Action if wanted.state in (None, *each.states)],
        queue_names=sorted({*app.client.store.count(cap=1), wanted.queue or ""} - {""}),
        totals=totals,
        age=age,
        problem=problem,
        carried=carried if len(found.jobs) < _PAGE_SIZE and len(carried) <= _MOST_CARRIED else None,
    )


def job(request: Request) -> Response:
    job_id = request.query_params.get("id", "")
    if (detail := operations.describe_job(site_of(request).app, job_id)) is None:
        raise no_such_job(job_id)
    return render(request, "job.html", job=detail)


def workflow(request: Request) -> Response:
    app, workflow_id = site_of(request).app, request.query_params.get("id", "")
    found = workflow_steps(app, workflow_id)
    if not found.steps:
        raise Refusal(404, no_such_workflow(app, workflow_id))
    waits, graph = waits_of(app, found), charts.lay_out(found.steps)
    return render(request, "workflow.html", id=workflow_id, found=found, waits=waits, graph=graph)


def dead(request: Request) -> Response:
    queue = request.query_params.get("queue") or None
    return render(
        request, "dead.html", queue=queue, dead=operations.dead_letters(site_of(request).app, queue)
    )


def schedules(request: Request) -> Response:
    app = site_of(request).app
    found = operations.schedules(app)
    return render(request, "schedules.html", schedules=found, when_empty=no_schedules(app))


def metrics(request: Request) -> Response:
    return Response(store_metrics(site_of(request).app), media_type=CONTENT_TYPE)


def _totals(summaries: Sequence[QueueSummary]) -> dict[State, Total]:
    return {
        state: Total(
            sum(each.counts[state] for each in summaries), any(state in each.capped for each in summaries)
        )
        for state in State
    }


def act_on_jobs(request: Request, form: QueryParams) -> Response:
    """Applies an action to the selected jobs. It asks first, unless it only runs those very jobs."""
    app = site_of(request).app
    action, ids = units.member("action", form.get("action"), Action), form.getlist("id")
    if ids and action is not Action.PROMOTE and "confirmed" not in form:
        cursor = form.get("cursor") or start_cursor(app)
        seen = preview(app, action, ids, cursor)
        if seen.count and (action is not Action.RETRY or seen.reruns_causes):
            fields = [("back", form.get("back", "")), *(("id", job_id) for job_id in ids), ("cursor", cursor)]
            return render(request, "confirm.html", action=action, fields=fields, seen=seen, of="selected")
        ids = ids if seen.count else []
    terminate = "terminate" in form
    effect = effect_of(app, action, ids, operations.apply(app, action, ids, terminate), terminate)
    is_page_gone = action is Action.DELETE and effect.changed and form.get("back", "").startswith("job?")
    return _report("jobs" if is_page_gone else form.get("back", ""), action, effect)


def retry_job(request: Request, form: QueryParams) -> Response:
    """Retries one job with the fields that were filled in."""
    typed = {name: form.get(name, "").strip() for name in ("args", "kwargs", "data")}
    changes = {name: read_json(name, text) for name, text in typed.items() if text}
    app, ids = site_of(request).app, [form.get("id", "")]
    changed = ids if operations.retry_with(app, ids[0], changes) else []
    return _report(form.get("back", ""), Action.RETRY, effect_of(app, Action.RETRY, ids, changed))


def act_on_matching(request: Request, form: QueryParams) -> Response:
    """Applies an action to a filter, a second at a time. The form carries the cursor between requests."""
    app, wanted = site_of(request).app, read_filter(form)
    action = units.member("action", form.get("action"), Action)
    fields = [("back", form.get("back", "")), *filter_fields(wanted).items()]
    if "confirmed" not in form:
        cursor = form.get("cursor") or start_cursor(app)  # jobs that are added meanwhile are left alone
        seen, fields = preview(app, action, wanted, cursor), [*fields, ("cursor", cursor)]
        return render(request, "confirm.html", action=action, fields=fields, seen=seen, of="matching")
    progress = apply_for_a_while(app, action, wanted, form.get("cursor"), "terminate" in form)
    if progress.cursor is None:
        return _report(form.get("back", ""), action, progress.total)
    fields.append(("cursor", progress.cursor))
    fields += [(flag, "yes") for flag in ("confirmed", "terminate") if flag in form]
    return render(request, "progress.html", action=action, fields=fields, changed=progress.total.changed)


def act_on_workflow(request: Request, form: QueryParams) -> Response:
    app, workflow_id = site_of(request).app, form.get("workflow", "")
    action = units.member("action", form.get("action", Action.CANCEL), Action)
    if action is Action.CANCEL and "confirmed" not in form:
        cursor = form.get("cursor") or start_cursor(app)
        fields = [("back", form.get("back", "")), ("workflow", workflow_id), ("cursor", cursor)]
        seen = preview(app, action, Filter(workflow=workflow_id), cursor)
        return render(request, "confirm.html", action=action, fields=fields, seen=seen, of="workflow")
    effect = apply_to_workflow(app, action, workflow_id, "terminate" in form)
    return _report(form.get("back", ""), action, effect)


def send_signal(request: Request, form: QueryParams) -> Response:
    value = value_from(form.get("value", ""))
    operations.signal(site_of(request).app, form.get("id", ""), form.get("name", ""), value)
    return back_to(form.get("back", ""), done="signal")


def retry_step(request: Request, form: QueryParams) -> Response:
    app, ids = site_of(request).app, form.getlist("id")
    changed = retry_from_step(app, ids, form.get("from_step", ""))
    return _report(form.get("back", ""), Action.RETRY, effect_of(app, Action.RETRY, ids, changed))


def set_queue(request: Request, form: QueryParams) -> Response:
    action, queue = form.get("action"), form.get("queue", "")
    if action not in ("pause", "resume", "limit"):
        raise InvalidOption("action takes one of pause, resume, limit.")
    changes = _edited_limits(form) if action == "limit" else {"paused": action == "pause"}
    operations.change_queue(site_of(request).app, queue, changes)
    return back_to(form.get("back", ""), done=action, about=queue)


def set_named_limit(request: Request, form: QueryParams) -> Response:
    operations.change_named_limit(site_of(request).app, form.get("limit", ""), _edited_limits(form))
    return back_to(form.get("back", ""), done="named", about=form.get("limit"))


def _edited_limits(form: QueryParams) -> dict[str, object]:
    """The fields that differ from what the form showed. Someone else may have changed the others since."""
    typed = {name: form[name].strip() for name in ("concurrency", "rate", "burst") if name in form}
    return {
        name: (text or None) if name == "rate" else _whole_number(form, name, 0, MAX_COST)
        for name, text in typed.items()
        if text != form.get(f"shown_{name}")
    }


def run_schedule(request: Request, form: QueryParams) -> Response:
    operations.run_schedule(site_of(request).app, form.get("name", ""))
    return back_to("schedules", done="run", about=form.get("name"))


async def login(request: Request) -> Response:
    form = await _read_form(request) if request.method == "POST" else request.query_params
    guard, back = request.app.state.guard, form.get("back", "")
    if not guard.accepts(form.get("token", "")):
        return render(request, "login.html", 401 if "token" in form else 200, back=back)
    response = back_to(back)
    guard.log_in(request, response)
    return response


def logout(request: Request) -> Response:
    guard, response = request.app.state.guard, back_to("login")
    try:
        guard.end_session(request)
    except OperationalError:
        response = back_to("login", done="unrecorded")
    guard.drop_cookie(request, response)
    return response


def _report(page: str, action: Action, effect: Effect) -> Response:
    return back_to(page, done=action, changed="_".join(map(str, msgspec.structs.astuple(effect))))


def _read_effect(changed: str) -> Effect:
    numbers = changed.split("_")[: len(Effect.__struct_fields__)]
    return Effect(*(int(each) if each.isdecimal() and len(each) < 13 else 0 for each in numbers))


def back_to(page: str, **outcome: object) -> Response:
    """Redirects to `page`, which is always one of the dashboard's own, whatever the form says."""
    name, _, query = page.partition("?")
    return RedirectResponse(link(name if name.isalpha() else "", **dict(parse_qsl(query)) | outcome), 303)


def _whole_number(form: QueryParams, field: str, lowest: int, highest: int = 2**31 - 1) -> int | None:
    if not (text := form.get(field, "").strip()):
        return None
    return units.whole_number(field, int(text[:20]) if text.isdecimal() else text, lowest, highest)


async def _read_form(request: Request) -> QueryParams:
    return QueryParams(await read_body(request, _MAX_FORM_BYTES))


def form_route(path: str, act: Callable[[Request, QueryParams], Response]) -> Route:
    async def endpoint(request: Request) -> Response:
        site_of(request).check_writable()
        return await run_in_threadpool(act, request, await _read_form(request))

    return Route(path, endpoint, methods=["POST"])


_PAGES = (queues, jobs, job, workflow, dead, schedules, metrics)
ROUTES = [
    Route("/", overview),
    *(Route(f"/{page.__name__}", page) for page in _PAGES),
    Route("/login", login, methods=["GET", "POST"]),
    Route("/logout", logout, methods=["POST"]),
    form_route("/jobs", act_on_jobs),
    form_route("/retry", retry_job),
    form_route("/matching", act_on_matching),
    form_route("/workflow", act_on_workflow),
    form_route("/signal", send_signal),
    form_route("/step", retry_step),
    form_route("/queues", set_queue),
    form_route("/limits", set_named_limit),
    form_route("/schedules", run_schedule),
]


def link(page: str, /, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value not in (None, "")})
    return f"./{page}?{query}" if query else f"./{page}"


def _as_datetime(at: float | datetime) -> datetime:
    return at if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)


def _pretty(value: object, indent: int = 2) -> str:
    return value if isinstance(value, str) else json.format(json.encode(value), indent=indent).decode()


_templates.globals.update(link=link, STATES=STATES, ACTIONS=list(Action), chosen_burst=chosen_burst)
_templates.filters.update(
    number="{:,}".format,
    duration=duration,
    compact=compact,
    moment=_as_datetime,
    relative=lambda at: relative(_as_datetime(at).timestamp()),
    pretty=_pretty,
    exactly=exactly,
)


def compile_templates() -> None:
    """Compiles every template now, so that the first view of a page is as quick as the rest."""
    for name in _templates.list_templates():
        _templates.get_template(name)


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    site, query = site_of(request), dict(request.query_params)
    page = request.scope["path"].rpartition("/")[2]
    done, changed = query.pop("done", ""), query.pop("changed", "")
    about = query.pop("about", None)
    shared = {
        "site": site,
        "page": page,
        "query": query,
        "here": link(page, **query).removeprefix("./"),
        "done": done,
        "about": about,
        "effect": _read_effect(changed),
        "status": status,
        "refresh_seconds": request.app.state.refresh_seconds,
    }
    return HTMLResponse(_templates.get_template(template).render(shared | values), status)
