"""Decodes what a store holds into data that is safe to show: bounded in size, with its secrets hidden."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from itertools import chain, pairwise
from typing import Any, TypeVar
from uuid import UUID

from msgspec import Struct, json

from chervil.app import Chervil
from chervil.client import backend
from chervil.client.actions import workflow_of
from chervil.client.history import open_shared
from chervil.client.options import context_of, readable_options
from chervil.client.settings import Settings
from chervil.client.status import IGNORED
from chervil.codec.serializers import PICKLE_NAMES, PRESETS
from chervil.exceptions import ContentDisallowed
from chervil.states import STARTED
from chervil.store.records import Entry, JobRecord, State
from chervil.utils.redaction import HIDDEN, LOOK_AHEAD, brief, encodable, is_secret, redact

Item = TypeVar("Item")

CUT = "…"
MAX_CHARACTERS = 64_000

_MAX_DEPTH = 32
_ITEM_COST = 8
_CODEC_SETTINGS = (
    *("max_payload_bytes", "signing_keys", "verify_signatures", "encryption_keys"),
    *("result_serializer", "result_compression"),
)
_VARYING = re.compile(r"\b(?:[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|0x[0-9a-f]+)\b|\d+(?:[.,]\d+)*")
_UUID = re.compile(rb"\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_MOST_SHAPES, _SHAPE_BYTES = 10_000, 2_000
_MESSAGE_CHARACTERS = 2_000
_SIGNATURE_CHARACTERS = 160


class RecordDecoder:
    """Decodes job records with the app's keys. It never unpickles, since viewing must not run code."""

    def __init__(self, app: Chervil) -> None:
        conf = Settings(app.defaults)
        conf.update({name: app.conf[name] for name in _CODEC_SETTINGS})
        for name in ("accept_content", "result_accept_content"):
            conf[name] = _without_pickle(app.conf[name] or app.conf.accept_content)
        self._codec = backend.payload_codec(conf)
        self._statuses = backend.status_codec(conf)
        self._groups: dict[bytes, str] = {}

    @staticmethod
    def of(app: Chervil) -> RecordDecoder:
        return app.client.attached(RecordDecoder, lambda: RecordDecoder(app))

    def close(self) -> None:
        """Holds nothing open."""

    def data(self, record: JobRecord, room: int = MAX_CHARACTERS) -> DisplayValue:
        """A queue job's data, or a task's "args" and "kwargs"."""
        if (payload := record.payload) is None:
            return DisplayValue(problem="Not kept: success drops arguments of over 1 KB.")

        def read() -> Any:
            args, kwargs, *_ = self._codec.open(payload, context_of(record))  # Celery's jobs may have more
            return readable_options(record).data_of(args, kwargs)

        return _display_value(read, room)

    def result(self, record: JobRecord) -> DisplayValue | None:
        if record.state is not State.COMPLETED or not (sealed := record.result) or sealed == IGNORED:
            return None
        return _display_value(lambda: self._statuses.open_value(record.id, sealed))

    def reported(self, record: JobRecord) -> DisplayValue | None:
        """The job's latest progress, or what `update_state` gave."""
        if not record.meta:
            return None
        if (notes := self.notes(record)) and (notes.get("info") is None or notes.get("state") == STARTED):
            return None
        return _display_value(lambda: self._statuses.open_meta(record).get("info"))

    def notes(self, record: JobRecord) -> dict[str, Any]:
        """The job's latest report as it is stored, with nothing hidden. Empty if it cannot be opened."""
        with suppress(Exception):
            return self._statuses.open_meta(record)
        return {}

    def error_group(self, record: JobRecord) -> str:
        """The `group_id` of its failure, if any. Errors that differ only in numbers are decoded once."""
        shape = _shape_of(record.result) if record.state is State.FAILED and not record.cause else None
        if shape and (known := self._groups.get(shape)):
            return known
        group = failure.group_id if (failure := self.failure(record)) else ""
        if shape:
            if len(self._groups) >= _MOST_SHAPES:
                self._groups.clear()
            self._groups[shape] = group
        return group

    def entry(self, record: JobRecord, entry: Entry, room: int) -> DisplayValue:
        return _display_value(
            lambda: open_shared(self._statuses, entry, record.id, workflow_of(record)), room
        )

    def failure(self, record: JobRecord, with_traceback: bool = False) -> Failure | None:
        """Why the job failed or was cancelled; while it is live, the error of its last retry."""
        if record.cause and record.state is State.FAILED:
            return Failure("DependencyFailed", "A job that it depends on did not succeed.")
        if record.state is State.FAILED and not record.result:
            return Failure("Unknown error", "")
        if record.state is State.COMPLETED or not record.result:
            return None
        return self.error(record.id, record.result, with_traceback)

    def error(self, job_id: str, sealed: bytes, with_traceback: bool = False) -> Failure:
        try:
            status = self._statuses.open_error(job_id, sealed)
        except Exception as error:
            return Failure("Unreadable error", _problem(error))
        return failure_from(status.value, status.traceback if with_traceback else None)


def _shape_of(sealed: bytes | None) -> bytes | None:
    """An error that is stored as bare JSON, with no traceback, and with zeros for its numbers and ids."""
    if not sealed or not sealed.startswith(b'{"exc_type":'):
        return None
    message = sealed.find(b',"exc_message":')
    end = sealed.rfind(b',"traceback":')
    if not 0 < message < end < _SHAPE_BYTES:
        return None
    return sealed[:message] + _UUID.sub(b"0" * 32, sealed[message:end]).translate(_ZEROS)


def plain(value: object, room: int = MAX_CHARACTERS) -> Any:
    """Converts `value` to JSON types with its secrets hidden, cut to about `room` characters."""
    return _Flattener(room).flatten(value, 0)


def plain_text(text: str, room: int = MAX_CHARACTERS) -> str:
    shown = redact(text[: room + LOOK_AHEAD])
    if len(shown) > room or len(text) > room + LOOK_AHEAD:
        shown = shown[:room] + CUT
    return encodable(shown)


def as_json(shown: object) -> str:
    """Formats a value as one line of JSON, as lists show it and as a search reads it."""
    return json.format(json.encode(shown), indent=0).decode()


def _is_secret_name(name: str | bytes) -> bool:
    text = name.decode("latin-1") if isinstance(name, bytes) else name
    return text.replace("-", "_").isidentifier() and is_secret(text)


def _is_secret_flag(item: object) -> bool:
    """Whether `item` is a command-line flag such as --password, whose value is the next item."""
    return isinstance(item, str) and item.startswith("--") and _is_secret_name(item)


class _Flattener:
    def __init__(self, room: int) -> None:
        self._room = room

    def flatten(self, value: object, depth: int) -> Any:
        self._room -= _ITEM_COST
        match value:
            case None | bool():
                return value
            case int() if value.bit_length() < 64:
                return value
            case int():
                return self._text(str(value) if value.bit_length() < 4_096 else hex(value))
            case float() if math.isfinite(value):
                return value
            case str():
                return self._text(value)
            case date() | time():
                return value.isoformat()
            case Decimal() | UUID():
                return self._text(str(value))
            case bytes():
                return self._text(repr(value[: MAX_CHARACTERS + LOOK_AHEAD]))
            case _ if depth > _MAX_DEPTH:
                return CUT
            case Mapping():
                shown = {
                    self._text(str(key)): HIDDEN if is_secret(str(key)) else self.flatten(each, depth + 1)
                    for key, each in self._fitting(value.items())
                }
                return shown if len(shown) == len(value) else shown | {CUT: CUT}
            case [str() | bytes() as name, _] if _is_secret_name(name):
                return [self.flatten(name, depth), HIDDEN]  # as in a list of headers
            case list() | tuple() | set() | frozenset():
                items = [
                    HIDDEN if _is_secret_flag(before) else self.flatten(each, depth + 1)
                    for before, each in pairwise(chain([None], self._fitting(value)))
                ]
                return items if len(items) == len(value) else [*items, CUT]
        return self._text(repr(value))

    def _text(self, text: str) -> str:
        shown = plain_text(text, max(self._room, 5 * _ITEM_COST))
        self._room -= len(shown)
        return shown

    def _fitting(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if self._room <= 0:
                return
            yield item


def open_app(store_url: str, *, create: bool = False) -> Chervil:
    """Returns an app that knows only its store. Unless `create`, the store must exist already."""
    return Chervil(store=store_url, store_create=create, set_as_current=False)


class DisplayValue(Struct, frozen=True):
    """A stored value with its secrets hidden, or else why it cannot be shown."""

    value: Any = None
    problem: str | None = None


class Failure(Struct, frozen=True):
    type: str
    message: str
    traceback: str | None = None

    @property
    def signature(self) -> str:
        """What like errors have in common: the type and the first line, with `#` for each number or id."""
        first = next(iter(self.message.strip().splitlines()), "")
        line = _VARYING.sub("#", first)[:_SIGNATURE_CHARACTERS].rstrip(": \t")
        return f"{self.type}: {line}" if line else f"{self.type} (no message)"

    @property
    def group_id(self) -> str:
        """A hash of the signature, safe in URLs and shells. No hidden secret goes into it."""
        return hashlib.blake2b(self.signature.encode(), digest_size=6).hexdigest()


def failure_from(error: BaseException, traceback: str | None = None) -> Failure:
    message = plain_text(brief(error, str, 4 * _MESSAGE_CHARACTERS), _MESSAGE_CHARACTERS)
    return Failure(plain_text(type(error).__name__, 200), message, traceback and plain_text(str(traceback)))


def _without_pickle(accepted: str | Iterable[str]) -> list[str]:
    entries = [accepted] if isinstance(accepted, str) else accepted
    return [name for entry in entries for name in PRESETS.get(entry, (entry,)) if name not in PICKLE_NAMES]


def _display_value(read: Callable[[], Any], room: int = MAX_CHARACTERS) -> DisplayValue:
    try:
        return DisplayValue(plain(read(), room))
    except Exception as error:  # a serializer is anyone's code, and the bytes may be anything
        return DisplayValue(problem=_problem(error))


def _problem(error: Exception) -> str:
    is_pickle = isinstance(error, ContentDisallowed) and PICKLE_NAMES[1] in str(error)
    reason = "It is a pickle, which only a worker reads." if is_pickle else error
    return plain_text(f"Cannot be opened here. {reason}", _MESSAGE_CHARACTERS)
