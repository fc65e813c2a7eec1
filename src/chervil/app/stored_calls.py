"""Holds stored calls against today's tasks: finds those that no longer fit, and gives them new arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from chervil.app.request import Request, read_request
from chervil.app.typed_calls import without_clashes
from chervil.canvas.compiler import PLUMBING, Input
from chervil.canvas.inputs import takes_details
from chervil.client.actions import Action
from chervil.client.options import JobOptions, context_of
from chervil.codec.typed import simplify
from chervil.exceptions import InvalidOption
from chervil.store.records import JobRecord

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.producer import Arguments
    from chervil.app.task import Task


def check_record(app: Chervil, record: JobRecord) -> None:
    """Raises what a worker would as it called the task: `TypeError`, `NotRegistered` or `DecodeError`."""
    task, request = app.tasks[record.name], read_request(app.client.codec, record)
    _checked(task, request, app.client.codec.format_of(record.payload or b"")[0])


def new_payloads(
    app: Chervil, record: JobRecord | None, args: Any, kwargs: Any, data: Any
) -> dict[str, bytes]:
    """What `actions.revive` takes to give a dead job new arguments, or a queue's job new data."""
    if (
        record is None
        or record.state not in Action.RETRY.states
        or (args is None and kwargs is None and data is UNSET)
    ):
        return {}
    return {record.id: new_payload(app, record, args, kwargs, data)}


def new_payload(app: Chervil, record: JobRecord, args: Any, kwargs: Any, data: Any) -> bytes:
    codec, options, old = app.client.codec, JobOptions.decode(record.options), record.payload or b""
    if not (isinstance(args, list | tuple | None) and isinstance(kwargs, Mapping | None)):
        raise InvalidOption("args takes a list, and kwargs a mapping.")
    if record.name in PLUMBING:
        raise InvalidOption(f"Job {record.id} only passes a value on. Retry the step that failed.")
    if options.is_task_call and data is not UNSET:
        raise InvalidOption(f"Job {record.id} calls a task, so it takes args and kwargs, and not data.")
    if not options.is_task_call and (args, kwargs) != (None, None):
        raise InvalidOption(f"Job {record.id} is a queue's, so it takes data, and not args or kwargs.")
    if codec.signer is None and codec.is_signed(old):
        raise InvalidOption(f"Job {record.id} is signed. To change it, use an app that has signing_keys.")
    context = context_of(record)
    serializer, compression = codec.format_of(old)
    old_args, old_kwargs, *rest = codec.open(old, context)  # a real Celery app's job has more
    if rest and isinstance(rest[0], str):
        raise InvalidOption(
            f"The arguments of job {record.id} are compressed or not JSON, so only Celery can write them. "
            "Send the task again."
        )
    request = Request(record.name, record.id, old_args, old_kwargs, options=options)
    task = app.tasks.find(record.name) if options.is_task_call else None
    if not options.is_task_call:
        args = [data if app.conf.is_celery else simplify(data)]
    elif task and options.input is None:
        args, kwargs = without_clashes(task, request, args, kwargs)
    request.update(args=old_args if args is None else args, kwargs=old_kwargs if kwargs is None else kwargs)
    call = _checked(task, request, serializer) if task else (request.args, dict(request.kwargs))
    return codec.seal((*call, *rest), context, serializer, compression)


def _checked(task: Task, request: Request, serializer: str) -> Arguments:
    """A step's input is not known yet, so only its place is checked."""
    args, kwargs, kind = request.args, dict(request.kwargs), request.options.input
    inputs = 3 if kind == Input.FAILURE and takes_details(task, request) else int(kind is not None)
    task._check(*[None] * inputs, *args, **kwargs)
    if task._types is None or request.options.input_at:
        return args, kwargs
    return task._types.dump(args, kwargs, serializer, inputs)
