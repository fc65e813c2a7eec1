"""What an action would do, for a confirmation: to how many jobs, to which, and to which others."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct, structs

from chervil.app import Chervil
from chervil.client import actions
from chervil.client.actions import STRIDE, Action, edges_of
from chervil.client.options import name_of
from chervil.operations import census
from chervil.operations.actions import began_at
from chervil.operations.display import RecordDecoder
from chervil.operations.find import Filter, Scan, known_total
from chervil.operations.jobs import JobSummary, summarise
from chervil.store.records import ENDED, JobRecord, Query, State, When
from chervil.utils import units
from chervil.utils.units import counted

_SAMPLE = 5
_MOST_NAMES = 5
_LEAST_STEPS = 12
_SENTENCES = {
    "running": "Running now: {}. Unless it is stopped, a running job finishes its attempt, and may complete.",
    "failing": "This also fails {} that cannot run without the chosen.",
    "starting": "This lets {} start: an errback, or any job that waits for a failure or for any ending.",
    "orphaned": "This leaves {} dead with no cause to retry. A retry would go on without the deleted job.",
    "results": "This deletes the results of {} in workflows, which later steps may need.",
    "causes": "This first runs the causes again: {} on which the chosen depend.",
    "followers": "This also brings back {} that the same failures ended.",
    "expired": "Past their expiry, and so not retried: {}.",
}


class Preview(Struct):
    """What an action would do if it began now."""

    count: int
    is_counted: bool  # otherwise there may be more
    names: dict[str, int]  # the commonest
    sample: list[JobSummary]
    consequences: list[str]  # in sentences
    affected: list[JobSummary]  # some of the jobs that were not chosen, and would change
    reruns_causes: bool
    cursor: str = ""  # for the action, which then leaves later jobs alone
    is_whole: bool = False  # otherwise there may be other names and consequences: ask again


def preview(
    app: Chervil, action: Action, chosen: Sequence[str] | Filter, cursor: str, seconds: float | None = None
) -> Preview:
    """Foresees an action from `cursor` on ids or a filter. It waits about `seconds`, or `math.inf`."""
    chosen = chosen if isinstance(chosen, Filter) else tuple(units.name("A job's id", key) for key in chosen)
    key, began = (Preview, action, chosen, cursor), began_at(cursor)
    found = census.take(
        app, key, lambda: _Forecast(app, action).count(chosen, began), seconds, _LEAST_STEPS, True
    )
    seen = structs.replace(found.value, cursor=cursor, is_whole=found.is_whole)
    if (
        not seen.is_counted
        and isinstance(chosen, Filter)
        and (total := known_total(app, action, chosen, may_wait=False)) is not None
    ):
        seen.count, seen.is_counted = total, True
    return seen


class _Forecast:
    def __init__(self, app: Chervil, action: Action) -> None:
        self._app, self._client, self._action = app, app.client, action
        self._chosen: set[str] = set()
        self._is_counted = False
        self._live: list[str] = []
        self._causes: set[str] = set()  # jobs whose ending has ended others
        self._names: Counter[str] = Counter()
        self._numbers: Counter[str] = Counter()  # by the keys of `_SENTENCES`
        self._sample: list[JobRecord] = []
        self._affected: list[JobRecord] = []

    def count(self, chosen: Sequence[str] | Filter, began: float) -> census.Count[Preview]:
        for page in self._pages(chosen, began):
            self._note([job for job in page if job.id not in self._chosen])
            yield self._result
        self._is_counted = True
        for _ in self._follow_edges() if self._live else ():
            yield self._result
        for _ in self._follow_causes():
            yield self._result
        yield self._result

    def _result(self) -> Preview:
        decoder, numbers = RecordDecoder.of(self._app), self._numbers
        return Preview(
            len(self._chosen),
            self._is_counted,
            dict(self._names.most_common(_MOST_NAMES)),
            [summarise(decoder, job) for job in self._sample],
            [text.format(counted(numbers[key], "job")) for key, text in _SENTENCES.items() if numbers[key]],
            [summarise(decoder, job) for job in self._affected],
            numbers["causes"] > 0,
        )

    def _pages(self, chosen: Sequence[str] | Filter, began: float) -> Iterator[list[JobRecord]]:
        if isinstance(chosen, Filter):
            for page in Scan(self._app, chosen, None, self._action.states, began):
                yield [job for job in page if actions.predates(job, began)]
        else:
            for page in actions.reread(self._client, chosen, lambda job: job.state in self._action.states):
                yield page

    def _note(self, jobs: list[JobRecord]) -> None:
        self._chosen.update(job.id for job in jobs)
        self._names.update(map(name_of, jobs))
        self._sample += jobs[: _SAMPLE - len(self._sample)]
        if self._action is Action.PROMOTE:
            return
        self._live += [job.id for job in jobs if job.state not in ENDED]
        self._numbers["running"] += sum(job.state is State.ACTIVE for job in jobs)
        dead = [job for job in jobs if job.state in Action.RETRY.states]
        self._causes |= self._client.store.in_use("cause", [job.id for job in dead]) if dead else set()
        if self._action is Action.RETRY:
            self._causes |= {job.cause for job in dead if job.cause and job.state is State.FAILED}
            self._numbers["expired"] += len(actions.expired(self._client, dead))
        else:
            steps = [job for job in jobs if job.links and job.links.workflow]
            self._numbers["results"] += sum(job.state is State.COMPLETED for job in steps)

    def _affect(self, how: str, jobs: Iterable[JobRecord | None]) -> None:
        others = [job for job in jobs if job and job.id not in self._chosen]
        self._numbers[how] += len(others)
        self._affected += others[: _SAMPLE - len(self._affected)]

    def _follow_causes(self) -> Iterator[None]:
        is_retry = self._action is Action.RETRY
        for cause in self._causes:
            if is_retry and cause not in self._chosen:
                self._affect("causes", self._client.records([cause]))
            for page in self._client.scan_pages(Query(cause=cause), STRIDE):
                self._affect("followers" if is_retry else "orphaned", page)
                yield None

    def _follow_edges(self) -> Iterator[None]:
        """Starts from the chosen jobs or from the blocked ones, whichever are fewer."""
        counts = self._client.store.count(cap=len(self._live) + 1)
        dependants: Callable[[str], list[str]] = self._client.store.dependants
        if sum(each.get(State.BLOCKED, 0) for each in counts.values()) <= len(self._live):
            waiting = defaultdict(list)
            for page in Scan(self._app, Filter(state=State.BLOCKED)):
                for job in page:
                    for edge in edges_of(job):
                        waiting[edge.parent].append(job.id)
                yield None
            self._live, dependants = [key for key in self._live if key in waiting], waiting.__getitem__
        ending, seen = set(self._live), set(self._chosen)
        for parent in self._live:  # which grows
            unseen = [key for key in dependants(parent) if key not in seen]
            seen.update(unseen)
            for page in actions.reread(self._client, unseen, lambda job: job.pending > 0):
                for job in page:
                    fails = any(edge.when is When.SUCCESS and edge.parent in ending for edge in edges_of(job))
                    self._affect("failing" if fails else "starting", [job])
                    if fails:
                        ending.add(job.id)
                        self._live.append(job.id)
                yield None
            if not unseen:
                yield None
