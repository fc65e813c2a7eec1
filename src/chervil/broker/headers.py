"""What the supervisor reads of a message: a few headers, and never its body."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

import msgspec

from chervil.broker.protocol import Message, TaskMessage, read_headers
from chervil.broker.protocol.message import head_of
from chervil.broker.protocol.tasks import read_moment
from chervil.client.endings import ENDING
from chervil.client.options import JobOptions
from chervil.exceptions import ChervilError
from chervil.telemetry import hooks
from chervil.utils.redaction import encodable

# The name of a job whose headers name no task. A child reads its body, and sends a better label back.
UNLABELLED = "chervil.unlabelled"
ENDING_HEADER = "chervil_ending"
NOT_BEFORE_HEADER = "chervil_not_before"
# Differs for each sending of a schedule's tick. Only the sending that a worker meets first is run.
TICK_HEADER = "chervil_tick"
# With an ending that a refusal caused: the name of the error, its text, and the queue that the task was for.
REFUSAL_HEADER = "chervil_refusal"

_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")
_TraceHeader = Annotated[str, msgspec.Meta(max_length=4_096)] | None  # so that all fit in a job's options


class Label(msgspec.Struct, array_like=True, gc=False):
    id: str
    name: str
    options: bytes = b""  # the hard time limit, which the supervisor enforces, and a trace's context
    due_at: float | None = None

    @classmethod
    def of(cls, task: TaskMessage) -> Label:
        return cls(task.id, task.task, _options(task.time_limit), _due_at(task.eta, None))


class _Headers(msgspec.Struct, gc=False):
    task: str
    id: str
    eta: str | None = None
    timelimit: tuple[float | None, float | None] | None = None
    chervil_ending: str | None = None
    chervil_not_before: float | None = None
    traceparent: _TraceHeader = None
    tracestate: _TraceHeader = None
    baggage: _TraceHeader = None


class _Envelope(msgspec.Struct, gc=False):
    headers: _Headers


_decode = msgspec.json.Decoder(_Envelope).decode


def read_label(envelope: bytes) -> Label:
    try:
        headers = _decode(head_of(envelope)).headers
        eta = read_moment("eta", headers.eta)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return _read_slowly(envelope)
    if headers.chervil_ending:
        return Label(headers.id, ENDING)
    trace = None
    if headers.traceparent and hooks.observers:
        trace = {name: value for name in _TRACE_HEADERS if (value := getattr(headers, name))}
    options = _options(headers.timelimit and headers.timelimit[0], trace)
    return Label(headers.id, headers.task, options, _due_at(eta, headers.chervil_not_before))


def with_headers(envelope: bytes, **headers: Any) -> Message:
    message = Message.copied_from(envelope)
    message.headers |= headers
    return message


def _read_slowly(envelope: bytes) -> Label:
    label = Label("unknown", UNLABELLED)
    with suppress(ChervilError):
        message = Message.from_envelope(envelope)
        if isinstance(given_id := message.headers.get("id") or message.properties.get("correlation_id"), str):
            label.id = encodable(given_id)
        if message.headers.get(ENDING_HEADER):
            return Label(label.id, ENDING)
        if isinstance(not_before := message.headers.get(NOT_BEFORE_HEADER), float):
            label.due_at = not_before
        if (task := read_headers(message)).task.isprintable() and task.id.isprintable():
            return Label(task.id, task.task, _options(task.time_limit), _due_at(task.eta, label.due_at))
    return label


def _options(time_limit: float | None, trace: dict[str, Any] | None = None) -> bytes:
    time_limit = time_limit if time_limit and time_limit > 0 else None
    return JobOptions(time_limit=time_limit, headers=trace).encode() if time_limit or trace else b""


def _due_at(eta: datetime | None, not_before: float | None) -> float | None:
    return max(eta.timestamp(), not_before or 0.0) if eta else not_before
