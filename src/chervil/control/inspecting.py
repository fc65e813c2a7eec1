"""`app.control.inspect()`: questions for workers, answered by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from chervil.client.options import payload_context
from chervil.exceptions import ChervilError
from chervil.protocol.control import Reply

if TYPE_CHECKING:
    from chervil.app import Chervil

Answers = dict[str, Any] | None


class Inspect:
    """Each question returns the answers by worker's name, or None if nobody answered in time."""

    def __init__(
        self,
        app: Chervil,
        destination: str | Iterable[str] | None = None,
        timeout: float = 1.0,
        callback: Callable[[Reply], object] | None = None,
        limit: int | None = None,
        pattern: str | None = None,
        matcher: str | None = None,
    ) -> None:
        self.app = app
        self.destination = destination
        self.timeout = timeout
        self._options: dict[str, Any] = {
            "callback": callback,
            "limit": limit,
            "pattern": pattern,
            "matcher": matcher,
        }

    def ping(self, destination: str | Iterable[str] | None = None) -> Answers:
        self.destination = destination or self.destination
        return self.ask("ping")

    def active(self, safe: bool | None = None) -> Answers:
        return self._jobs("active", safe)

    def reserved(self, safe: bool | None = None) -> Answers:
        return self._jobs("reserved", safe)

    def scheduled(self, safe: bool | None = None) -> Answers:
        return self.ask("scheduled")

    def query_task(self, *ids: str | Iterable[str]) -> Answers:
        flat = [each for given in ids for each in ([given] if isinstance(given, str) else given)]
        return self.ask("query_task", ids=flat)

    def registered(self, *taskinfoitems: str) -> Answers:
        return self.ask("registered", taskinfoitems=list(taskinfoitems))

    registered_tasks = registered

    def active_queues(self) -> Answers:
        return self.ask("active_queues")

    def revoked(self) -> Answers:
        return self.ask("revoked")

    def stats(self) -> Answers:
        return self.ask("stats")

    def conf(self, with_defaults: bool = False) -> Answers:
        return self.ask("conf", with_defaults=with_defaults)

    def report(self) -> Answers:
        return self.ask("report")

    def clock(self) -> Answers:
        return self.ask("clock")

    def ask(self, question: str, **arguments: Any) -> Answers:
        replies = self.app.control.broadcast(
            question, arguments, self.destination, reply=True, timeout=self.timeout, **self._options
        )
        return {worker: answer for reply in replies or () for worker, answer in reply.items()} or None

    def _jobs(self, question: str, safe: bool | None) -> Answers:
        answers = self.ask(question, safe=safe)
        if not safe and not self.app.client.sends_messages:
            lists = (jobs for jobs in (answers or {}).values() if isinstance(jobs, list))
            self._add_arguments([job for jobs in lists for job in jobs if job.get("args") is None])
        return answers

    def _add_arguments(self, jobs: list[dict[str, Any]]) -> None:
        """A worker's supervisor opens no payload, so those of a store's jobs are opened here."""
        client = self.app.client
        for job, record in zip(jobs, client.records([job["id"] for job in jobs]), strict=True):
            if record and record.payload:
                context = payload_context(record.name, record.id, record.options, record.links)
                with suppress(ChervilError):
                    job["args"], job["kwargs"] = client.codec.open(record.payload, context)
