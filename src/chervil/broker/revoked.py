"""Keeps the latest revokes in the result backend, for workers that start after the command was sent."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from zlib import crc32

from chervil import states
from chervil.broker.broker import Broker
from chervil.broker.protocol import ResultMessage, TaskMessage
from chervil.broker.results.base import Chords, ResultBackend, Stored
from chervil.exceptions import ChervilError, DecodeError, OperationalError, TaskRevokedError
from chervil.store.calls import pages

log = logging.getLogger("chervil")

REMEMBER_SECONDS = 3 * 3_600.0

# A backend cannot append, so of two callers that rewrite a list at once, one loses. Many lists make it rare.
_LISTS = 16
_MOST_IN_A_LIST = 1_000


def note_revoked(broker: Broker, ids: Iterable[str]) -> None:
    """Never raises, since the workers that are up must still hear of the revoke."""
    if (backend := _backend(broker)) is None:
        return
    added: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for task_id in ids:
        added[_name(broker, crc32(task_id.encode(errors="replace")) % _LISTS)][task_id] = time.time()
    try:
        lists = []
        for name, known in zip(added, _read(backend, list(added)), strict=True):
            latest = dict(list((known | added[name]).items())[-_MOST_IN_A_LIST:])
            data = backend.encode(ResultMessage(name, states.STARTED, latest))
            lists.append(Stored(name, data, state=states.STARTED))  # a success could not be overwritten
        if lists:
            backend.write(lists)
    except ChervilError as error:
        log.warning("Only the workers that are up now will know of this revoke. %s", error)


def recently_revoked(broker: Broker) -> list[str]:
    if (backend := _backend(broker)) is None:
        return []
    try:
        lists = _read(backend, [_name(broker, number) for number in range(_LISTS)])
        return [task_id for known in lists for task_id in known]
    except ChervilError as error:
        log.warning("The result backend could not be asked what has been revoked. %s", error)
        return []


def show_revoked(broker: Broker, ids: Sequence[str]) -> None:
    """Stores the state at once, since a message may be far back in its queue while someone waits for it."""
    from chervil.broker.follow_ups import result_of, stored  # only workers need that module

    backend, error = broker.backend, TaskRevokedError("revoked")
    if not backend or backend.chords is Chords.REFUSED:  # rpc:// has nowhere to put it
        return
    try:
        for page in pages(ids):
            found = zip(page, backend.read(page), strict=True)
            tasks = [TaskMessage("", id=each) for each, data in found if _is_waiting(backend, each, data)]
            if tasks:
                backend.write(
                    [stored(backend, task, result_of(task, states.REVOKED, error)) for task in tasks]
                )
    except OperationalError as outage:
        log.warning("Revoked tasks will show as such only when their messages arrive. %s", outage)


def _is_waiting(backend: ResultBackend, task_id: str, data: bytes | None) -> bool:
    try:
        return not data or backend.decode(task_id, data).status == states.RETRY
    except DecodeError:
        return False


def _backend(broker: Broker) -> ResultBackend | None:
    """Only where there are commands, and not `rpc://`, which a worker cannot read."""
    backend = broker.backend
    return backend if broker.mailbox and backend and backend.chords is not Chords.REFUSED else None


def _name(broker: Broker, number: int) -> str:
    return f"chervil-revoked-{broker.conf.control_exchange}-{number}"


def _read(backend: ResultBackend, names: Sequence[str]) -> list[dict[str, float]]:
    """When each id was revoked. A list that cannot be read or trusted counts as empty."""
    oldest, lists = time.time() - REMEMBER_SECONDS, []
    for name, data in zip(names, backend.read(names) if names else (), strict=True):
        known: dict[str, float] = {}
        with suppress(ChervilError, AttributeError, TypeError):
            revoked = backend.decode(name, data).result if data else {}
            known = {task_id: at for task_id, at in revoked.items() if at > oldest}
        lists.append(known)
    return lists
