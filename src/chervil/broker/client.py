"""An app's client when it names a broker: alone, or beside a store on the way across."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn, cast

from chervil import states
from chervil.broker.broker import Broker
from chervil.broker.compose import is_message, parcel_of
from chervil.broker.protocol import ResultMessage
from chervil.broker.results.base import Chords, ResultBackend
from chervil.client import worker_registry
from chervil.client.client import Client
from chervil.client.status import Status
from chervil.exceptions import InvalidOption, OperationalError
from chervil.store.calls import pages
from chervil.store.protocol import Listener, Store, Topic
from chervil.store.records import JobRecord, NewJob, State

log = logging.getLogger("chervil")

_ENDED = {states.SUCCESS: State.COMPLETED, states.FAILURE: State.FAILED, states.REVOKED: State.CANCELLED}


class _Result(JobRecord, kw_only=True, gc=False):
    """What the backend has for an id, in the shape that waits and results read."""

    message: ResultMessage

    @classmethod
    def of(cls, message: ResultMessage) -> _Result:
        state = _ENDED.get(message.status, State.ACTIVE)
        return cls(
            id=message.task_id,
            state=state,
            message=message,
            queue="",
            name="",
            payload=None,
            options=b"",
            priority=0,
            retries=0,
            losses=0,
            created_at=0.0,
        )


class _Results:
    """Reads the store, if there is one, and the backend for the ids that it lacks."""

    def __init__(self, store: Store | None, broker: Broker) -> None:
        self._store = store
        self._broker = broker

    def get(self, ids: Sequence[str], watch: bool = False) -> list[JobRecord | None]:
        records: list[JobRecord | None] = self._store.get(ids, watch) if self._store else [None] * len(ids)
        missing = [job_id for job_id, record in zip(ids, records, strict=True) if record is None]
        if not missing or not (backend := self._backend()):
            return records
        found = dict(zip(missing, backend.read(missing, watch), strict=True))
        return [
            record or self._read(backend, each, found[each])
            for each, record in zip(ids, records, strict=True)
        ]

    def listen(self, topic: Topic) -> Listener:
        return self._store.listen(topic) if self._store else self._broker.backend_for("Waiting").listen()

    def _backend(self) -> ResultBackend | None:
        backend = self._broker.backend
        if self._store is None:
            return self._broker.backend_for("Reading a task's state")
        return backend if backend and backend.chords is not Chords.REFUSED else None

    def _read(self, backend: ResultBackend, task_id: str, data: bytes | None) -> _Result | None:
        if data is None:  # a backend cannot tell a task that waits from one that never was
            return None if self._store else _Result.of(ResultMessage(task_id, states.PENDING))
        try:
            return _Result.of(backend.decode(task_id, data))
        except ValueError as error:  # one bad result must not end the other waits of this process
            return _Result.of(ResultMessage(task_id, states.FAILURE, error))


class _Publisher:
    """Stands in for the store of an app that has none. It can add jobs, as messages, and nothing else."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.location = broker.transport.location

    def add(self, jobs: Sequence[NewJob], swaps: Sequence[object] = (), connection: object = None) -> None:
        if swaps or not all(map(is_message, jobs)):
            self._refuse()
        self._broker.send([parcel_of(job) for job in jobs])

    def close(self) -> None:
        self._broker.close()

    def __getattr__(self, verb: str) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise InvalidOption("This needs job records, and a broker keeps none. Pass store= to the app.")


class BrokerClient(Client):
    broker: Broker

    def __init__(self, broker: Broker, store: Store | None, *arguments: Any) -> None:
        super().__init__(store or cast(Store, _Publisher(broker)), *arguments)
        self.broker = broker
        self.sends_messages = store is None
        self._watched = cast(Store, _Results(store, broker))
        self._has_asked_who_serves = self.sends_messages

    def add(self, jobs: Sequence[NewJob], connection: object = None) -> dict[int, str]:
        refused = super().add(jobs, connection)
        if not self._has_asked_who_serves:
            self._has_asked_who_serves = True
            with suppress(OperationalError):  # the jobs are stored, and this is only advice
                self._say_if_never_served()
        return refused

    def results(self, ids: Sequence[str]) -> list[JobRecord | None]:
        return [record for page in pages(ids) for record in self._watched.get(page)]

    def status(self, record: JobRecord) -> Status:
        if not isinstance(record, _Result):
            return super().status(record)
        return Status(record.message.status, record.message.result, record.message.traceback)

    def kept_by_backend(self, job_id: str) -> ResultMessage | None:
        [record] = self.results([job_id])
        return record.message if isinstance(record, _Result) else None

    def forget(self, job_id: str) -> None:
        if not self.sends_messages:
            super().forget(job_id)
        if self.broker.backend:
            self.broker.backend.forget([job_id])

    def close(self) -> None:
        super().close()
        self.broker.close()

    def _say_if_never_served(self) -> None:
        if not worker_registry.was_ever_served(self.store):
            log.warning(
                "Jobs now go to %s, which no worker has ever served. Celery's workers read only the broker: "
                "start Chervil's with the same store=.",
                self.store.location,
            )
