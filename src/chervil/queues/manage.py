"""What an operator does with a queue. None of it needs the app's code, and all of it works on tasks' jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

from chervil.app.job import BaseJob
from chervil.client import actions
from chervil.client.streams import amend_queue, queue_limits
from chervil.client.sync_async import Flavoured, operation
from chervil.exceptions import InvalidOption
from chervil.store.protocol import Store
from chervil.store.records import ENDED, MAX_BATCH_JOBS, UNSTARTED, Limits, Query, Scope, State
from chervil.utils import units

if TYPE_CHECKING:
    from chervil.app import Chervil

J = TypeVar("J", bound=BaseJob)

_SCANS_A_PAGE = 20


class JobPage(list[J]):
    """Pass `cursor` back for the next page. It is None after the last; a short page may have more."""

    cursor: str | None = None


class Managing(Flavoured, Generic[J]):
    _job_kind: type[J]

    def __init__(self, app: Chervil, name: str) -> None:
        self.app = app
        self.name = units.name("A queue's name", name)

    # Looking

    @operation
    def get_job(self, job_id: str) -> J | None:
        [record] = self.app.client.records([units.name("A job's id", job_id)])
        return self._job_kind(self.app, record) if record and record.queue == self.name else None

    @operation
    def get_jobs(
        self,
        state: str | None = None,
        *,
        name: str | None = None,
        tag: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> JobPage[J]:
        """Waiting jobs come in their order, delayed ones soonest first, and ended ones latest first."""
        query = Query(
            queue=self.name,
            state=None if state is None else units.member("state", state, State),
            name=None if name is None else units.name("name", name),
            tag=None if tag is None else units.name("tag", tag),
        )
        return self._page(query, limit, cursor)

    @operation
    def get_job_counts(self) -> dict[str, int]:
        counts = self._counts()
        return {state.value: counts.get(state, 0) for state in State}

    @operation
    def count(self) -> int:
        """The jobs that are yet to start: waiting, delayed or blocked."""
        return sum(number for state, number in self._counts().items() if state in UNSTARTED)

    # Limits, which hold across all workers

    @operation
    def pause(self) -> None:
        """Jobs can still be added, and those that are running go on."""
        amend_queue(self._store, self.name, paused=True)

    @operation
    def resume(self) -> None:
        amend_queue(self._store, self.name, paused=False)

    @operation
    def is_paused(self) -> bool:
        return queue_limits(self._store, self.name).paused

    @operation
    def set_rate_limit(self, rate: float | str | None) -> None:
        amend_queue(self._store, self.name, rate=units.per_second("rate", rate))

    @operation
    def set_concurrency(self, concurrency: int | None) -> None:
        amend_queue(self._store, self.name, concurrency=_concurrency(concurrency))

    @operation
    def get_limits(self) -> Limits:
        return queue_limits(self._store, self.name)

    @operation
    def set_group_limits(
        self, key: str | None = None, concurrency: int | None = 1, rate: float | str | None = None
    ) -> None:
        """For one `group_key`, or each that has no limits of its own. Keys always take turns."""
        limits = Limits(_concurrency(concurrency), units.per_second("rate", rate))
        self._store.set_limits(self._group(key), limits)

    @operation
    def clear_group_limits(self, key: str | None = None) -> None:
        self._store.set_limits(self._group(key), None)

    @operation
    def get_group_limits(self) -> dict[str | None, Limits]:
        return {scope.key: limits for scope, limits in self._store.limits("group", self.name).items()}

    # Dead letters

    @operation
    def dead_letters(self, limit: int = 100, cursor: str | None = None) -> JobPage[J]:
        return self._page(Query(queue=self.name, state=State.FAILED), limit, cursor)

    @operation
    def retry_dead_letters(self, job_id: str | None = None) -> int:
        """Runs one again, or all of them, with the jobs that their failures ended. Returns how many."""
        if job_id is None:
            return actions.retry_dead_letters(self.app, self.name)
        records = self.app.client.records([units.name("job_id", job_id)])
        ours = [each for each in records if each and (each.queue, each.state) == (self.name, State.FAILED)]
        return len(actions.revive(self.app, ours))

    @operation
    def purge_dead_letters(self) -> int:
        return self._clean(State.FAILED, self._store.now())

    # Removing. Each returns how many jobs it deleted.

    @operation
    def drain(self) -> int:
        """Deletes waiting and delayed jobs, those in line behind their key, and their dependants here."""
        return actions.drain(self.app.client, self.name)

    @operation
    def clean(
        self, older_than: units.Duration = 0, state: str = "completed", limit: int | None = None
    ) -> int:
        """Deletes the jobs in `state` that ended, or else were added, at least this long ago."""
        before = self._store.now() - (units.time_limit("older_than", older_than) or 0.0)
        if (chosen := units.member("state", state, State)) is State.ACTIVE:
            raise InvalidOption("clean leaves running jobs alone. Cancel them with terminate=True.")
        most = None if limit is None else units.whole_number("limit", limit, 1)
        return self._clean(chosen, before, most)

    @operation
    def obliterate(self, force: bool = False) -> int:
        """Deletes every job, limit and event. While jobs are running, that needs `force`."""
        if not force and (active := self._counts().get(State.ACTIVE)):
            raise InvalidOption(f"{active:,} jobs of {self.name!r} are running. Wait, or pass force=True.")
        amend_queue(self._store, self.name, paused=True)
        # Ended jobs go in a pass of their own, which needs no list of them.
        passes = ((*UNSTARTED, State.ACTIVE), tuple(ENDED))
        deleted = sum(
            actions.delete_all(self.app.client, [self.name], each, lambda _: True) for each in passes
        )
        for scope in [*self._store.limits("group", self.name), Scope("queue", self.name)]:
            self._store.set_limits(scope, None)
        return deleted

    @property
    def _store(self) -> Store:
        return self.app.client.store

    def _counts(self) -> dict[State, int]:
        return self._store.count(self.name).get(self.name, {})

    def _group(self, key: str | None) -> Scope:
        return Scope("group", self.name, None if key is None else units.name("key", key))

    def _clean(self, state: State, before: float, limit: int | None = None) -> int:
        return actions.delete_all(
            self.app.client, [self.name], [state], lambda job: actions.predates(job, before), limit
        )

    def _page(self, query: Query, limit: int, cursor: str | None) -> JobPage[J]:
        limit = units.whole_number("limit", limit, 1, MAX_BATCH_JOBS)
        page: JobPage[J] = JobPage()
        for _ in range(_SCANS_A_PAGE):
            found = self._store.find(query, limit - len(page), cursor)
            page += [self._job_kind(self.app, record) for record in found.jobs]
            page.cursor = cursor = found.cursor
            if cursor is None or len(page) == limit:
                break
        return page


def _concurrency(value: int | None) -> int | None:
    return None if value is None else units.whole_number("concurrency", value, 1)
