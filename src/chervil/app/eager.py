"""Runs a task in its caller: `apply`, and every call under `task_always_eager`."""

from __future__ import annotations

import contextvars
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from chervil import states
from chervil.app.execution import AttemptResult, TaskExecutor
from chervil.app.producer import Arguments
from chervil.app.request import Request, current_request
from chervil.app.results import EagerResult
from chervil.app.retry import next_attempt
from chervil.canvas.signatures import has_callbacks
from chervil.client.options import JobOptions
from chervil.client.plan import make_plan, new_id
from chervil.client.setup import payload_codec
from chervil.exceptions import Replaced
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app.task import Task

Options = Mapping[str, Any]


def run(
    task: Task, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, place: Options | None = None
) -> EagerResult:
    """`place` has the fields of `JobOptions` that a step gets from its workflow."""
    if has_callbacks(options):
        return cast("EagerResult", task.signature(args, kwargs, options).apply())
    if task.is_async:
        return _wait_for(arun(task, args, kwargs, options, place))
    executor, request = TaskExecutor(task), _first_request(task, args, kwargs, options, place)
    while (ending := executor.run(request)).state == states.RETRY:
        request = _next_request(task, request, ending)
    return _result(task, request, ending, options)


async def arun(
    task: Task, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, place: Options | None = None
) -> EagerResult:
    if not task.is_async or has_callbacks(options):
        return run(task, args, kwargs, options, place)
    executor, request = TaskExecutor(task), _first_request(task, args, kwargs, options, place)
    while (ending := await executor.arun(request)).state == states.RETRY:
        request = _next_request(task, request, ending)
    return _result(task, request, ending, options)


def run_as_if_sent(
    task: Task, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options
) -> EagerResult:
    return task.apply(*round_trip(task, args, kwargs, options), **options)


async def arun_as_if_sent(
    task: Task, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options
) -> EagerResult:
    return await arun(task, *round_trip(task, args, kwargs, options), options)


def round_trip(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options) -> Arguments:
    """Tests that run eagerly should see what a worker would: a tuple as a list, and a set as an error."""
    codec, serializer = payload_codec(task.app.conf), options.get("serializer") or task.serializer
    args, kwargs = codec.open(codec.seal((args, kwargs), (), serializer), ())
    return args, kwargs


def _wait_for(coroutine: Any) -> EagerResult:
    import asyncio

    # On a thread of its own, since the caller's may already run a loop.
    with ThreadPoolExecutor(1) as thread:
        result: EagerResult = thread.submit(contextvars.copy_context().run, asyncio.run, coroutine).result()
    return result


def _first_request(
    task: Task, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, place: Options | None
) -> Request:
    call_options = {key: value for key, value in options.items() if key not in ("retries", "throw")}
    plan = make_plan(task.app.conf, task.name, task.sender.all_options(args, kwargs, call_options))
    job_options = JobOptions.decode(plan.options)
    if place:
        job_options = replace(job_options, **{**place, "root_id": job_options.root_id or place["root_id"]})
    job_id = units.name("task_id", options.get("task_id") or new_id())
    return _eager(Request(task.name, job_id, args, dict(kwargs), options.get("retries") or 0, job_options))


def _next_request(task: Task, last: Request, ending: AttemptResult) -> Request:
    again = next_attempt(task.app.conf, last, ending.value)
    return _eager(
        Request(last.task, last.id, again.args, dict(again.kwargs), last.retries + 1, again.options)
    )


def _eager(request: Request) -> Request:
    request.update(is_eager=True, hostname=socket.gethostname(), outer=current_request.get())
    request.started = time.monotonic()
    return request


def _result(task: Task, request: Request, ending: AttemptResult, options: Options) -> EagerResult:
    if isinstance(ending.value, Replaced) and ending.state == states.IGNORED:
        from chervil.canvas.eager import run_as

        replacement = run_as(ending.value.signature, request)
        ending = AttemptResult(replacement.state, replacement.result)
    throw = options.get("throw")
    if ending.state == states.FAILURE and (task.app.conf.task_eager_propagates if throw is None else throw):
        raise ending.value
    value = None if ending.state == states.IGNORED else ending.value
    return EagerResult(request.id or "", value, ending.state, ending.traceback, task.app)
