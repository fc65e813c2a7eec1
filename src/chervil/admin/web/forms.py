"""What the dashboard's buttons do. Each ends in a redirect, so that a reload repeats nothing."""

from __future__ import annotations

from collections.abc import Callable
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from chervil import operations
from chervil.admin.web.pages import filter_fields, read_filter
from chervil.admin.web.render import link, render
from chervil.admin.web.site import read_body, site_of
from chervil.exceptions import InvalidOption
from chervil.operations import Action
from chervil.operations.actions import apply_for_a_while, start_cursor
from chervil.utils import units

_MAX_FORM_BYTES = 256 * 2**10
_SAMPLE = 5


def act_on_jobs(request: Request, form: QueryParams) -> Response:
    """On the jobs that are named. What cannot be undone is asked about first."""
    action, ids = units.member("action", form.get("action"), Action), form.getlist("id")
    if ids and action in (Action.CANCEL, Action.DELETE) and "confirmed" not in form:
        fields = [("back", form.get("back", "")), *(("id", job_id) for job_id in ids)]
        return render(request, "confirm.html", action=action, fields=fields, count=len(ids), sample=None)
    changed = operations.apply(site_of(request).app, action, ids, terminate="terminate" in form)
    is_page_gone = action is Action.DELETE and form.get("back", "").startswith("job?")
    return _back("jobs" if is_page_gone else form.get("back", ""), done=action, changed=len(changed))


def act_on_matching(request: Request, form: QueryParams) -> Response:
    """The form carries the cursor from one stint to the next, so the server keeps nothing."""
    app, wanted = site_of(request).app, read_filter(form)
    action = units.member("action", form.get("action"), Action)
    fields = [("back", form.get("back", "")), *filter_fields(wanted).items()]
    if "confirmed" not in form:
        fields.append(("cursor", start_cursor(app)))  # what comes while the question is open is left alone
        sample = operations.search(app, wanted, _SAMPLE, states=action.states)
        return render(request, "confirm.html", action=action, fields=fields, count=None, sample=sample)
    progress = apply_for_a_while(app, action, wanted, form.get("cursor"), "terminate" in form)
    changed = progress.changed + (_whole_number(form, "changed", 0) or 0)
    if progress.cursor is None:
        return _back(form.get("back", ""), done=action, changed=changed)
    fields += [("cursor", progress.cursor), ("changed", str(changed))]
    fields += [(flag, "yes") for flag in ("confirmed", "terminate") if flag in form]
    return render(request, "progress.html", action=action, fields=fields, changed=changed)


def act_on_workflow(request: Request, form: QueryParams) -> Response:
    workflow = site_of(request).app.workflow(form.get("workflow", ""))
    if form.get("action") == Action.RETRY:
        return _back(form.get("back", ""), done=Action.RETRY, changed=workflow.retry())
    if "confirmed" not in form:
        fields = [("back", form.get("back", "")), ("workflow", workflow.id)]
        return render(request, "confirm.html", action=Action.CANCEL, fields=fields, count=None, sample=None)
    return _back(form.get("back", ""), done=Action.CANCEL, changed=workflow.cancel("terminate" in form))


def set_queue(request: Request, form: QueryParams) -> Response:
    queue = site_of(request).queue(form.get("queue", ""))
    match action := form.get("action"):
        case "pause":
            queue.pause()
        case "resume":
            queue.resume()
        case "limit":
            rate = units.per_second("The rate", form.get("rate", "").strip() or None)
            concurrency = _whole_number(form, "concurrency", 1)  # both are read before either is set
            queue.set_concurrency(concurrency)
            queue.set_rate_limit(rate)
        case _:
            raise InvalidOption("action takes one of pause, resume, limit.")
    return _back(form.get("back", ""), done=action)


def run_schedule(request: Request, form: QueryParams) -> Response:
    site_of(request).app.run_cron(form.get("name", ""))
    return _back("schedules", done="run")


async def login(request: Request) -> Response:
    form = await _read_form(request) if request.method == "POST" else request.query_params
    guard, back = request.app.state.guard, form.get("back", "")
    if not guard.accepts(form.get("token", "")):
        return render(request, "login.html", 401 if "token" in form else 200, back=back)
    response = _back(back)
    guard.log_in(request, response)
    return response


async def logout(request: Request) -> Response:
    response = _back("login")
    request.app.state.guard.log_out(request, response)
    return response


def _back(page: str, **news: object) -> Response:
    """Always to one of our own pages, whatever the form says."""
    name, _, query = page.partition("?")
    return RedirectResponse(link(name if name.isalpha() else "", **dict(parse_qsl(query)) | news), 303)


def _whole_number(form: QueryParams, field: str, lowest: int) -> int | None:
    text = form.get(field, "").strip()
    return units.whole_number(field, int(text[:20]) if text.isdecimal() else text, lowest) if text else None


async def _read_form(request: Request) -> QueryParams:
    return QueryParams(await read_body(request, _MAX_FORM_BYTES))


def _route(path: str, act: Callable[[Request, QueryParams], Response]) -> Route:
    async def endpoint(request: Request) -> Response:
        site_of(request).check_writable()
        return await run_in_threadpool(act, request, await _read_form(request))

    return Route(path, endpoint, methods=["POST"])


ROUTES = [
    Route("/login", login, methods=["GET", "POST"]),
    Route("/logout", logout, methods=["POST"]),
    _route("/jobs", act_on_jobs),
    _route("/matching", act_on_matching),
    _route("/workflow", act_on_workflow),
    _route("/queues", set_queue),
    _route("/schedules", run_schedule),
]
