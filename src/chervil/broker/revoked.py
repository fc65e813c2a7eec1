"""Keeps the latest revokes in the result backend, for workers that start after the command was sent."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from zlib import crc32

from chervil import states
from chervil.broker.broker import Broker
from chervil.broker.protocol import ResultMessage, TaskMessage
from chervil.broker.results import Chords, EncodedResult, ResultBackend
from chervil.exceptions import ChervilError, DecodeError, StoreError, TaskRevokedError
from chervil.store.calls import pages

log = logging.getLogger("chervil")

REMEMBER_SECONDS = 3 * 3_600.0

# A backend cannot append, but it never overwrites a success. So each addition to a list is a success under
# the next free number, and the list itself only saves readers from going through them all.
_LISTS = 16
_MOST_IN_A_LIST = 1_000
_MOST_TRIES = 100
_OBJECTION_SECONDS = 1.0  # for the worker that runs a revoked task to say so
_RUNNING = "chervil-running-"

Revokes = dict[str, float]  # when each id was revoked


def note_revoked(broker: Broker, ids: Iterable[str]) -> None:
    """Never raises, since the workers that are up must still hear of the revoke."""
    if (backend := _backend(broker)) is None:
        return
    added: defaultdict[int, Revokes] = defaultdict(dict)
    for task_id in ids:
        added[crc32(task_id.encode(errors="replace")) % _LISTS][task_id] = time.time()
    try:
        for number, revokes in added.items():
            _append(backend, _name(broker, number), dict(list(revokes.items())[-_MOST_IN_A_LIST:]))
    except ChervilError as error:
        log.warning("Only the workers that are up now will know of this revoke. %s", error)


def recently_revoked(broker: Broker) -> list[str]:
    if (backend := _backend(broker)) is None:
        return []
    try:
        return [task_id for number in range(_LISTS) for task_id in _read(backend, _name(broker, number))[1]]
    except ChervilError as error:
        log.warning("The result backend could not be asked what has been revoked. %s", error)
        return []


class RevokedStates:
    """Stores REVOKED early, since a message may be far back in its queue while someone waits for it.

    Every worker hears a revoke, and only the one that runs the task knows that it goes on. That worker
    leaves a mark in the backend, and the others pause before they look for one.
    """

    def __init__(self, broker: Broker) -> None:
        self._backend = _backend(broker)
        self._pending: set[str] = set()
        self._lock = threading.Lock()

    def show(self, unstarted: set[str], running: Sequence[str]) -> None:
        if (backend := self._backend) is None:
            return
        with self._lock:
            if unstarted and not self._pending:
                threading.Thread(target=self._show_pending, args=(backend,), daemon=True).start()
            self._pending |= unstarted
        with suppress(ChervilError):
            for task_id in running:
                _write(backend, _RUNNING + task_id, states.STARTED, None)

    def _show_pending(self, backend: ResultBackend) -> None:
        from chervil.broker.follow_ups import result_of, stored  # only workers need that module

        time.sleep(_OBJECTION_SECONDS / 10)  # a burst of commands shares one thread
        with self._lock:
            ids, self._pending, error = sorted(self._pending), set(), TaskRevokedError("revoked")
        time.sleep(_OBJECTION_SECONDS)
        try:
            for page in pages(ids):
                found = zip(
                    page, backend.read([_RUNNING + each for each in page]), backend.read(page), strict=True
                )
                tasks = [
                    TaskMessage("", id=each)
                    for each, mark, data in found
                    if not mark and _is_waiting(backend, each, data)
                ]
                if tasks:
                    backend.write(
                        [stored(backend, task, result_of(task, states.REVOKED, error)) for task in tasks]
                    )
        except ChervilError as outage:
            log.warning("Revoked tasks will show as such only when their messages arrive. %s", outage)


def _is_waiting(backend: ResultBackend, task_id: str, data: bytes | None) -> bool:
    try:
        return not data or backend.decode(task_id, data).status == states.RETRY
    except DecodeError:
        return False


def _write(backend: ResultBackend, key: str, state: str, value: object) -> None:
    backend.write([EncodedResult(key, backend.encode(ResultMessage(key, state, value)), state=state)])


def _backend(broker: Broker) -> ResultBackend | None:
    """Only where there are commands, and not `rpc://`, which a worker cannot read."""
    backend = broker.backend
    return backend if broker.mailbox and backend and backend.chords is not Chords.REFUSED else None


def _name(broker: Broker, number: int) -> str:
    return f"chervil-revoked-{broker.conf.control_exchange}-{number}"


def _append(backend: ResultBackend, name: str, added: Revokes) -> None:
    for _ in range(_MOST_TRIES):
        count, known = _read(backend, name)
        if added.keys() <= known.keys():
            return _write(
                backend, name, states.STARTED, [count, dict(list(known.items())[-_MOST_IN_A_LIST:])]
            )
        _write(backend, f"{name}-{count}", states.SUCCESS, [count + 1, added])
    raise StoreError(f"{backend.location} did not keep it.")


def _read(backend: ResultBackend, name: str) -> tuple[int, Revokes]:
    """The number of additions to a list, and its revokes. What cannot be read or trusted counts as empty."""
    oldest, count, key = time.time() - REMEMBER_SECONDS, 0, name
    known: Revokes = {}
    while (data := backend.read([key])[0]) or key == name:
        count += key != name
        with suppress(ChervilError, AttributeError, TypeError, ValueError):
            reached, revokes = backend.decode(key, data or b"").result
            count = max(count, reached)
            known |= {task_id: at for task_id, at in revokes.items() if at > oldest}
        key = f"{name}-{count}"
    return count, known
