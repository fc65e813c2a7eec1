"""Celery's remote-control commands and monitoring events, and the logical clock that they carry."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from chervil.exceptions import DecodeError
from chervil.utils.redaction import encodable, redact

Reply = dict[str, Any]  # a worker's name, and its answer
Event = dict[str, Any]

TEXT_LENGTH = 1_024


class ReplyTo(msgspec.Struct):
    exchange: str
    routing_key: str


class Command(msgspec.Struct, omit_defaults=True):
    method: str
    arguments: dict[str, Any] | None = None
    destination: list[str] | None = None
    pattern: str | None = None
    matcher: str | None = None  # "glob" or "pcre"
    ticket: str | None = None
    reply_to: ReplyTo | None = None
    seal: str | None = None  # a signed copy; Celery ignores it

    @classmethod
    def read(cls, body: object) -> Command:
        try:
            return msgspec.convert(body, cls)
        except msgspec.ValidationError as error:
            raise DecodeError(f"The message is not a command: {error}") from error

    def body(self) -> dict[str, Any]:
        fields = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        return fields | ({"reply_to": msgspec.structs.asdict(self.reply_to)} if self.reply_to else {})

    def is_for(self, worker: str) -> bool:
        if self.destination:
            return worker in self.destination
        if not self.pattern:
            return True
        if self.matcher != "pcre":
            return fnmatchcase(worker, self.pattern)
        try:
            return re.match(self.pattern, worker) is not None
        except re.error:
            return False


class Clock:
    """A Lamport clock, by which monitors order the events of different workers."""

    def __init__(self) -> None:
        self.value = 0
        self._lock = threading.Lock()

    def tick(self, heard: object = None) -> int:
        with self._lock:
            self.value = max(self.value, heard if type(heard) is int and heard < 2**53 else 0) + 1
            return self.value


def event(kind: str, hostname: str, clock: int, at: float | None = None, **fields: Any) -> Event:
    return {
        "type": kind,
        "hostname": hostname,
        "timestamp": time.time() if at is None else at,
        "utcoffset": -time.localtime().tm_gmtoff / 3_600,  # hours west
        "pid": os.getpid(),
        "clock": clock,
        **fields,
    }


def routing_key(events: list[Event]) -> str:
    """Task events travel in lists, and a worker's one at a time."""
    kind: str = events[0]["type"]
    return "task.multi" if kind.startswith("task-") else kind.replace("-", ".")


def call_fields(task_id: str, name: str, headers: Mapping[str, Any]) -> dict[str, Any]:
    """What `task-sent` and `task-received` say about a call. It comes from the headers alone."""
    retries = headers.get("retries")
    return {
        "uuid": task_id,
        "name": _text(headers.get("shadow")) or name,
        "args": _text(headers.get("argsrepr")),
        "kwargs": _text(headers.get("kwargsrepr")),
        "retries": retries if type(retries) is int else 0,
        **{key: _text(headers.get(key)) for key in ("root_id", "parent_id", "eta", "expires")},
    }


def shown(text: str, length: int = TEXT_LENGTH) -> str:
    """Cuts `text` short, hides its secrets and makes it valid UTF-8, for a monitor."""
    return encodable(redact(text[: 4 * length])[:length])


def _text(value: object) -> str | None:
    return shown(value) if isinstance(value, str) else None
