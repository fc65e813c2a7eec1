"""Celery's remote-control commands, and the logical clock that its commands and events carry."""

from __future__ import annotations

import re
import threading
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from chervil.exceptions import DecodeError

Reply = dict[str, Any]  # a worker's name, and its answer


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
    """Lamport's. Monitors order the events of different workers by it."""

    def __init__(self) -> None:
        self.value = 0
        self._lock = threading.Lock()

    def tick(self, heard: object = None) -> int:
        with self._lock:
            self.value = max(self.value, heard if type(heard) is int and heard < 2**53 else 0) + 1
            return self.value
