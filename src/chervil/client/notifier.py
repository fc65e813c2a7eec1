"""One thread and one connection that pass the store's hints on to any number of sleeping readers."""

from __future__ import annotations

import logging
import selectors
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from typing import Literal

from chervil.client.waiter import LINGER_SECONDS, POLL_SECONDS
from chervil.exceptions import OperationalError
from chervil.store.protocol import Store, Topic
from chervil.store.records import Hints
from chervil.utils.threads import Waker

log = logging.getLogger(__name__)

Subject = tuple[Literal["job", "queue"], str]


class Notifier:
    """A reader sets an alarm, then reads, then sleeps on the alarm for `POLL_SECONDS` at the most."""

    def __init__(self, store: Store, topic: Topic) -> None:
        self._store = store
        self._topic: Topic = topic
        self._alarms: dict[Subject, set[Future[None]]] = {}
        self._lock = threading.Lock()
        self._waker = Waker()
        self._is_running = False
        self._needed_until = 0.0

    @contextmanager
    def on(self, subject: Subject) -> Iterator[Future[None]]:
        alarm: Future[None] = Future()
        with self._lock:
            self._alarms.setdefault(subject, set()).add(alarm)
            self._needed_until = time.monotonic() + LINGER_SECONDS
            if not self._is_running:
                threading.Thread(target=self._run, name="chervil-alarms", daemon=True).start()
                self._is_running = True
        try:
            yield alarm
        finally:
            with self._lock:
                others = self._alarms.get(subject, set())
                others.discard(alarm)
                if not others:
                    self._alarms.pop(subject, None)

    def close(self) -> None:
        self._needed_until = 0.0
        self._waker.ring()

    def _run(self) -> None:
        while True:
            try:
                self._listen()
            except OperationalError as error:
                log.debug("Readers poll until the store can be heard again: %s", error)
                time.sleep(POLL_SECONDS)
            with self._lock:
                if time.monotonic() >= self._needed_until:
                    self._is_running = False
                    return

    def _listen(self) -> None:
        with closing(self._store.listen(self._topic)) as listener, selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            selector.register(self._waker, selectors.EVENT_READ)
            self._ring(Hints(anything=True))  # for what happened before we could hear it
            while time.monotonic() < self._needed_until:
                selector.select(POLL_SECONDS)
                self._waker.clear()
                self._ring(listener.read())

    def _ring(self, hints: Hints) -> None:
        subjects: list[Subject] = [("queue", name) for name in hints.queues]
        subjects += [("job", job_id) for job_id in hints.jobs]
        with self._lock:
            for subject in list(self._alarms) if hints.anything else subjects:
                for alarm in self._alarms.pop(subject, ()):
                    alarm.set_result(None)
