"""The way from a signature to Celery's messages, for an app that has a broker and no store."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from chervil.app.overrides import Call, pass_through
from chervil.app.request import note_children, running_request
from chervil.app.results import AsyncResult
from chervil.app.signalling import WAIT_FOR
from chervil.broker.broker import Broker
from chervil.broker.canvas import heads, normal, tails, tasks_in, with_one_end
from chervil.broker.compose import Dispatch, plan_message
from chervil.broker.protocol import TaskMessage
from chervil.broker.results import CANNOT_GROW_CHORD, CountingBackend
from chervil.canvas.compiler import body_of, chain_steps, compile_canvas
from chervil.canvas.inputs import own_arguments
from chervil.canvas.primitives import MAPS, chain, chord, chunks, group, is_empty_chain, signature
from chervil.canvas.signatures import CALLBACK_OPTIONS, Signature
from chervil.client.options import needs_store
from chervil.exceptions import InvalidOption

if TYPE_CHECKING:
    from chervil.app import Chervil


def send(canvas: Signature, broker: Broker) -> Any:
    canvas = canvas.clone()
    result = canvas.freeze()
    if isinstance(canvas, group) and not len(result):
        return result
    for step in compile_canvas(canvas).steps.values() if canvas._is_typed() else ():
        own_arguments(canvas.app, step)  # which raises for a wrong value
    whole = normal(wire_form(canvas))
    _check(canvas.app, broker, whole)
    parent = running_request()
    dispatch = Dispatch(broker, Sending(canvas.app), is_foreign=False, root_id=parent and parent.root_id)
    dispatch.add(whole)
    broker.send(dispatch.ready())
    if canvas.options.get("add_to_parent", True):
        note_children(dispatch.first_ids)
    return result


def add_to_chord(app: Chervil, broker: Broker, task: TaskMessage, canvas: Signature) -> AsyncResult[Any]:
    if not (task.chord and task.group_id):
        raise InvalidOption("add_to_chord works only in a task that is a member of a chord's header.")
    if not isinstance(broker.backend, CountingBackend):
        raise InvalidOption(CANNOT_GROW_CHORD)
    whole = with_one_end(normal(wire_form(canvas)))
    [last] = tails(whole)
    last["options"] |= {"chord": task.chord, "group_id": task.group_id}
    dispatch = Dispatch(broker, Sending(app), is_foreign=False, root_id=task.root_id)
    dispatch.add(whole)
    broker.backend.grow_chord(task.group_id, last["options"]["task_id"])
    broker.send(dispatch.ready())
    return AsyncResult(last["options"]["task_id"], app)


class Sending:
    """The app's side of `broker.compose.Sending`."""

    def __init__(self, app: Chervil) -> None:
        self._app = app

    def offer(self, task: dict[str, Any]) -> dict[str, Any] | None:
        call = pass_through(self._app, Call(task["task"], task["args"], task["kwargs"], task["options"]))
        return call and dict(zip(("task", "args", "kwargs", "options"), call, strict=True))

    def all_options(self, task: dict[str, Any]) -> Mapping[str, Any]:
        name, kwargs, options = task["task"], task["kwargs"], task["options"]
        if name in MAPS:  # a map goes wherever the task that it calls would
            name, options = kwargs["task"]["task"], {**kwargs["task"].get("options", {}), **options}
        return self._app.sender_for(name).all_options(task["args"], kwargs, options)


def wire_form(sig: Signature, keywords: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Plain data that every serializer takes. `keywords` are those of the workflow that it starts."""
    if sig.task == WAIT_FOR:
        raise needs_store("wait_for")
    sig = sig.group() if isinstance(sig, chunks) else sig
    keywords = sig.keywords if sig.immutable else {**sig.keywords, **(keywords or {})}
    if isinstance(sig, chord):
        body, header = body_of(sig), wire_form(sig.header, keywords)
        if is_empty_chain(body):
            sig, keywords = chain(app=sig.app, args=sig.args, options=sig.options), {"tasks": [header]}
        else:
            keywords = {"kwargs": {}, "header": header, "body": wire_form(body)}
    elif isinstance(sig, chain | group):
        is_group = isinstance(sig, group)
        parts = enumerate(sig.tasks if is_group else chain_steps(sig.tasks))
        keywords = {
            "tasks": [wire_form(part, keywords if is_group or not at else None) for at, part in parts]
        }
    elif sig.task in MAPS:
        keywords = {**keywords, "task": wire_form(signature(keywords["task"]))}
    keywords = keywords if sig.subtask_type else sig._plain(keywords)
    options = {option: _plain(value) for option, value in sig.options.items()}
    for option in options.keys() & CALLBACK_OPTIONS:
        options[option] = [wire_form(callback) for callback in sig.callbacks(option)]
    return dict(sig) | {"args": list(sig["args"]), "kwargs": keywords, "options": options}


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, datetime):
        return value.isoformat()
    return value.name if type(value).__module__ == "kombu.entity" else value


def _check(app: Chervil, broker: Broker, whole: dict[str, Any]) -> None:
    """Later steps are sent by workers, and their mistakes should be raised here."""
    reply_to = broker.backend and broker.backend.reply_to()
    first = {id(head) for head in heads(whole)}
    for step in tasks_in(whole):
        if reply_to:
            step["options"].setdefault("reply_to", reply_to)
        if id(step) not in first:
            plan_message(broker, step["task"], step["options"])
        elif task := app.tasks.get(step["task"]):
            task._check(*step["args"], **step["kwargs"])
