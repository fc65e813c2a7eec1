"""Celery's result backends: the interfaces that they implement, and `open_backend`, which picks one by URL.

A child process encodes a result, and whoever holds the bytes writes them in batches.
"""

from __future__ import annotations

import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from enum import Enum
from typing import Any

import msgspec
from msgspec import Struct

from chervil import states
from chervil.broker.protocol import ResultFormat, ResultMessage
from chervil.broker.routing import Topology
from chervil.broker.transports import Transport
from chervil.client.settings import Settings
from chervil.exceptions import (
    ChervilError,
    ImproperlyConfigured,
    InvalidOption,
    MissingExtra,
    ResultRefused,
    StoreError,
    StoreUnavailable,
)
from chervil.store.common import PollListener
from chervil.store.protocol import Listener
from chervil.utils import units
from chervil.utils.imports import require
from chervil.utils.redaction import redact, redact_url

log = logging.getLogger("chervil.worker")

POLL_SECONDS = 0.1
CANNOT_GROW_CHORD = "add_to_chord needs a Redis backend, or store=."

# Results as Celery nests them: [[id, parent], members], where a single task has no members.
Tree = Sequence[Any]
# Refusals that drivers raise as they do outages: bad values, limits and triggers, by SQLSTATE's class ...
_REFUSING_STATES = ("22", "23", "54", "P0")
# ... and MySQL's for a row or packet that is too large, text that does not fit, a trigger and a check.
_REFUSING_NUMBERS = (1118, 1153, 1301, 1366, 1644, 3819)
pack = msgspec.msgpack.Encoder().encode
# By the start of the URL: the module, its class, and the extra that it needs.
BACKENDS = {
    **dict.fromkeys(
        ("redis", "rediss", "valkey", "valkeys", "sentinel", "socket"),
        (f"{__name__}.redis", "RedisBackend", "redis"),
    ),
    "rpc": (f"{__name__}.rpc", "RpcBackend", "amqp"),
    "db": (f"{__name__}.sql", "SqlBackend", "sqlalchemy"),
    "cache": (f"{__name__}.memcached", "MemcachedBackend", "memcached"),
    "mongodb": (f"{__name__}.mongodb", "MongoBackend", "mongodb"),
    "django-db": ("chervil.contrib.django.results", "DjangoBackend", "django"),
}


class BackendConfig(Struct):
    url: str
    conf: Settings
    format: ResultFormat
    transport: Transport
    topology: Topology


class EncodedResult(Struct, array_like=True, omit_defaults=True, gc=False):
    id: str
    data: bytes
    reply_to: str | None = None
    state: str = states.SUCCESS


class ChordPart(Struct, array_like=True, gc=False):
    """One member's report to its chord."""

    group_id: str
    index: int | None
    result: ResultMessage


class Chords(Enum):
    COUNTED = "the member that ends last sends the body"
    POLLED = "the task celery.chord_unlock waits for the members' results"
    REFUSED = "results cannot be read by a worker"


class ResultBackend(ABC):
    """A result backend, safe across threads and forks. An outage raises `StoreUnavailable`."""

    chords = Chords.POLLED
    failures: tuple[type[Exception], ...] = ()  # what its client library raises

    def __init__(self, config: BackendConfig) -> None:
        self.format = config.format
        self.location = redact_url(config.url)
        expires = units.time_limit("result_expires", config.conf.result_expires)
        self.expires = max(int(expires), 1) if expires else 0

    def encode(self, result: ResultMessage) -> bytes:
        return self.format.encode(result)

    def decode(self, task_id: str, data: bytes) -> ResultMessage:
        return self.format.decode(data, task_id)

    def is_success(self, task_id: str, data: bytes | None) -> bool:
        """False also for a result that cannot be read."""
        with suppress(ChervilError):
            return data is not None and self.decode(task_id, data).status == states.SUCCESS
        return False

    @abstractmethod
    def write(self, results: Sequence[EncodedResult]) -> None:
        """Writes results in order, never over a SUCCESS. After `ResultRefused`, some may be written."""

    def write_or_explain(self, results: Sequence[EncodedResult]) -> dict[str, ResultRefused]:
        """Writes the reason in place of each result that is refused. Returns the refused successes, by id."""
        try:
            self.write(results)
        except ResultRefused as refusal:
            if half := len(results) // 2:
                return self.write_or_explain(results[:half]) | self.write_or_explain(results[half:])
            [result] = results
            self._write_refusal(result, refusal)
            return {result.id: refusal} if result.state == states.SUCCESS else {}
        return {}

    @abstractmethod
    def read(self, ids: Sequence[str], watch: bool = False) -> list[bytes | None]:
        """Returns each encoded result, or None. With `watch`, the listener reports changes to them."""

    @abstractmethod
    def forget(self, ids: Sequence[str]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def write_note(self, key: str, value: object, is_final: bool = False) -> None:
        """Keeps a value of our own for as long as a result. Of two final ones, the first stays."""
        state = states.SUCCESS if is_final else states.STARTED
        try:
            self._write_note(EncodedResult(key, self.encode(ResultMessage(key, state, value)), state=state))
        except ResultRefused as refusal:
            raise StoreError(str(refusal)) from refusal

    def read_note(self, key: str) -> Any:
        [data] = self.read([key])
        return self.decode(key, data).result if data else None

    def _write_note(self, note: EncodedResult) -> None:
        self.write([note])

    def takes_id(self, task_id: str) -> bool:
        """Whether a result can be kept under this id."""
        return True

    def listen(self) -> Listener:
        return PollListener(POLL_SECONDS)

    def reply_to(self) -> str | None:
        """Where the results of this process's calls are to be sent, if that depends on the process."""
        return None

    def remove_expired(self) -> None:  # noqa: B027
        """Deletes expired results, on a server that does not expire them by itself."""

    def save_group(self, group_id: str, tree: Tree) -> None:
        raise self._keeps_no_groups()

    def restore_group(self, group_id: str) -> Tree | None:
        raise self._keeps_no_groups()

    def delete_group(self, group_id: str) -> None:
        raise self._keeps_no_groups()

    def is_refusal(self, error: Exception) -> bool:
        """Whether the error, one of `failures`, is caused by the data, so that a retry cannot help."""
        return False

    def refused(self, problem: object) -> ResultRefused:
        return ResultRefused(f"The result backend at {self.location} does not take the result ({problem}).")

    def _write_refusal(self, result: EncodedResult, refusal: ResultRefused) -> None:
        state = states.FAILURE if result.state == states.SUCCESS else result.state
        reason = ResultMessage(result.id, state, refusal, date_done=datetime.now(UTC))
        try:
            self.write([EncodedResult(result.id, self.encode(reason), result.reply_to, state)])
        except ResultRefused:
            self._check_writable()
        log.error("The %s of task %s is not stored. %s", result.state, result.id, refusal)

    def _check_writable(self) -> None:
        """Raises `StoreError` if the backend refuses every result, so that they wait as in an outage."""
        probe = str(uuid.uuid4())
        try:
            self.write([EncodedResult(probe, self.encode(ResultMessage(probe, states.SUCCESS)))])
        except ResultRefused as refusal:
            raise StoreError(f"{refusal} It takes no other either. Check its permissions.") from refusal
        with suppress(StoreError):  # it expires too
            self.forget([probe])

    def _keeps_no_groups(self) -> InvalidOption:
        return InvalidOption(f"The backend {self.location} cannot keep a group. Use another, or store=.")

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except ChervilError:
            raise
        except self.failures as error:
            problem = redact(str(error).partition("\n")[0][:200])
            if self.is_refusal(error):
                raise self.refused(problem) from error
            raise StoreUnavailable(
                f"The result backend at {self.location} could not be used ({problem}). "
                "Check that it is running, and that the URL is right."
            ) from error


class CountingBackend(ResultBackend):
    """A store of keys that can count a chord's members."""

    chords = Chords.COUNTED

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.options = config.conf.result_backend_transport_options or {}
        prefix = self.options.get("global_keyprefix") or ""
        self.prefix = prefix if not prefix or prefix[-1] in ":_-." else f"{prefix}_"
        self.task_prefix = f"{self.prefix}celery-task-meta-"
        self.group_prefix = f"{self.prefix}celery-taskset-meta-"

    @abstractmethod
    def open_chord(self, group_id: str, size: int, tree: Tree) -> None:
        """Starts a chord's count, before any member is sent. `size` is the number that will report."""

    @abstractmethod
    def count_part(self, part: ChordPart) -> bool:
        """Counts a member, and returns whether it is to finish the chord. A rerun gets the same answer."""

    def grow_chord(self, group_id: str, member: str) -> None:
        """Makes room for one more member."""
        raise InvalidOption(CANNOT_GROW_CHORD)

    def chord_parts(self, group_id: str) -> list[ResultMessage]:
        """What the members reported, for a chord whose group was not saved."""
        return []

    @abstractmethod
    def close_chord(self, group_id: str) -> None:
        """Removes a chord's count, after its body has been sent."""


def count_leaves(tree: Tree) -> int:
    return 1 if tree[1] is None else sum(map(count_leaves, tree[1]))


def as_stored(format: ResultFormat, data: bytes) -> bytes | str:
    """Celery stores text where its serializer writes text, unless that is compressed."""
    is_text = format.serializer.content_encoding == "utf-8" and not data.startswith(b"\0")
    return data.decode() if is_text else data


def as_bytes(stored: bytes | str) -> bytes:
    return stored.encode() if isinstance(stored, str) else bytes(stored)


class Row(msgspec.Struct, gc=False):
    status: str
    result: bytes | None  # serialized on its own
    traceback: str | None
    children: list[Any] = []
    date_done: datetime | None = None
    extra: bytes = b""  # in the backend's own form, if it has a place for it


unpack = msgspec.msgpack.Decoder(Row).decode


def is_refused_by_database(error: BaseException | None) -> bool:
    """Whether an error from any SQL driver is caused by the data, and not by an outage."""
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
    number = error.args[0] if error and error.args else None
    return str(state).startswith(_REFUSING_STATES) or number in _REFUSING_NUMBERS


class RowBackend(ResultBackend):
    def encode(self, result: ResultMessage) -> bytes:
        fields = self.format.to_fields(result)
        traceback = fields["traceback"] and fields["traceback"].replace("\0", "\\0")  # which no column takes
        # Rows expire by this date, so every state has one.
        date = result.date_done or datetime.now(UTC)
        value, extra = self.format.dumps(fields["result"]), self._dump_extra(result.extra)
        return pack(Row(result.status, value, traceback, result.children, date, extra))

    def decode(self, task_id: str, data: bytes) -> ResultMessage:
        row = unpack(data)
        value = None if row.result is None else self.format.loads(row.result)
        fields: dict[str, Any] = msgspec.structs.asdict(row) | {"result": value}
        return self.format.from_fields(self._load_extra(fields.pop("extra")) | fields, task_id)

    def oldest_kept(self) -> datetime:
        return datetime.now(UTC) - timedelta(seconds=self.expires)

    def _dump_extra(self, extra: dict[str, Any]) -> bytes:
        return b""

    def _load_extra(self, data: bytes) -> dict[str, Any]:
        return {}


def open_backend(config: BackendConfig) -> ResultBackend | None:
    """Checks the URL and returns its backend, without connecting. None if results are not kept."""
    if config.url in ("", "disabled"):
        return None
    family = config.url.partition(":")[0].partition("+")[0].lower()
    if family not in BACKENDS:
        return _open_celerys(config)
    if config.url.startswith("cache+memory"):
        from chervil.broker.results.memory import MemoryBackend

        return MemoryBackend(config)
    module, name, extra = BACKENDS[family]
    backend: ResultBackend = getattr(require(module, f"A {family} result backend", extra), name)(config)
    return backend


def _open_celerys(config: BackendConfig) -> ResultBackend:
    try:
        from chervil.broker.results.borrowed import open_borrowed
    except ImportError as error:
        # Under `chervil.as_celery`, the name `celery` is ours, and raises an error of ours.
        advice = (
            "which chervil.as_celery hides. Run the app on Celery itself, with: chervil -A APP worker"
            if isinstance(error, ChervilError)
            else "which is not installed. Run: pip install 'chervil[celery]'"
        )
        raise MissingExtra(
            f"{unknown_backend(config.url)} Others, such as cassandra://, need Celery, {advice}"
        ) from error
    return open_borrowed(config)


def unknown_backend(url: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"There is no result backend called {url.partition(':')[0].partition('+')[0][:60]!r}. "
        "Use redis://, rpc://, db+postgresql:// or another db+ URL, "
        "cache+memcached://, mongodb:// or django-db."
    )
