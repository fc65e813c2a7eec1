"""Finds and counts the jobs that match a filter."""

from __future__ import annotations

import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct, structs

from chervil.app import Chervil
from chervil.canvas.compiler import COLLECT
from chervil.canvas.unique import began_with_key
from chervil.client.actions import STATES, STRIDE, Action
from chervil.client.history import awaited_by
from chervil.client.options import name_of
from chervil.exceptions import InvalidOption
from chervil.operations import census
from chervil.operations.dead import dead_letters
from chervil.operations.display import CUT, RecordDecoder
from chervil.operations.holders import keys_of
from chervil.operations.jobs import JobSummary, arguments_text, parking_text, summarise
from chervil.operations.overview import NoSuchQueue, recent_counts
from chervil.store.records import ENDED, MAX_BATCH_JOBS, JobRecord, Query, State
from chervil.utils import units

SEARCH_SECONDS = 0.05

_COUNT_SECONDS = 0.02
_LEAST_COUNTED = 2  # strides
_BEFORE_MATCH, _AFTER_MATCH = 20, 140  # characters


class Filter(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Selects the jobs that match every field given."""

    state: State | None = None
    queue: str | None = None
    name: str | None = None  # whole, or what follows a dot; in double quotes, only whole
    tag: str | None = None
    workflow: str | None = None
    key: str | None = None  # a group key or a unique key
    error: str | None = None  # an error's type, or its whole signature
    error_group: str | None = None  # the id of a group of dead letters
    text: str | None = None  # in any case, the whole id, or part of the name, arguments, wait or error shown


class Found(Struct):
    """One page of search results."""

    jobs: list[JobSummary]
    cursor: str | None  # None at the end; a short or empty page may have more after it


class _Position(Struct, array_like=True):
    before: float  # when the scan began: it leaves out jobs added since, and so it ends
    state: int = 0
    queue: str = ""
    inner: str | None = None


class Scan:
    """Walks the store's indexes a page at a time. Its `cursor` lets any process go on from there."""

    def __init__(
        self,
        app: Chervil,
        wanted: Filter,
        cursor: str | None = None,
        states: Sequence[State] = STATES,
        began: float | None = None,
    ) -> None:
        self._store = app.client.store
        self._decoder = RecordDecoder.of(app)
        self._wanted = wanted = _checked(wanted)
        self._text = wanted.text and _folded(wanted.text)
        self._workflow = wanted.workflow and app.workflow(wanted.workflow).stored_id
        self._states = [state for state in states if wanted.state in (None, state)]
        if wanted.error_group:
            self._states = [state for state in self._states if state is State.FAILED]
        self._at = _decode(cursor) if cursor else _Position(self._store.now() if began is None else began)
        self._indexes = [
            each for each in self._list_indexes() if each[:2] >= (self._at.state, self._at.queue)
        ]
        if self._indexes and self._indexes[0][:2] != (self._at.state, self._at.queue):
            self._at.inner = None

    @property
    def is_done(self) -> bool:
        return not self._indexes

    @property
    def cursor(self) -> str | None:
        if self.is_done:
            return None
        self._at.state, self._at.queue, _ = self._indexes[0]
        return urlsafe_b64encode(msgspec.msgpack.encode(self._at)).decode()

    def __iter__(self) -> Iterator[list[JobRecord]]:
        while not self.is_done:
            yield self.step()

    def step(self, most: int = STRIDE) -> list[JobRecord]:
        """Reads on, for up to `most` matches."""
        wanted = self._wanted
        is_sparse = self._text or wanted.error or wanted.error_group or wanted.key
        limit = STRIDE if is_sparse else min(most, STRIDE)
        while True:
            page = self._store.find(self._indexes[0][2], limit, self._at.inner)
            hits = [position for position, record in enumerate(page.jobs) if self.matches(record)]
            if len(hits) <= most:
                break
            limit = hits[most]  # again, for a cursor just before the first match too many
        self._at.inner = page.cursor
        if page.cursor is None:
            del self._indexes[0]
        return [page.jobs[position] for position in hits]

    def _list_indexes(self) -> list[tuple[int, str, Query]]:
        wanted = self._wanted
        if wanted.tag or wanted.workflow:
            return [(0, "", Query(tag=wanted.tag, workflow=self._workflow, queue=wanted.queue))]
        counts = self._store.count(wanted.queue, cap=1)
        return [
            (STATES.index(state), queue + "\0" * position, structs.replace(named, queue=queue, state=state))
            for state in self._states
            for queue in sorted(counts)
            # A live job may move to a state that is empty now.
            if state in counts[queue] or (state not in ENDED and counts[queue].keys() - ENDED)
            for position, named in enumerate(_name_queries(wanted.name))
        ]

    def matches(self, record: JobRecord) -> bool:
        """Tests the fields that the store's indexes do not, and the state, which may have changed."""
        error, group, text = self._wanted.error, self._wanted.error_group, self._text
        if record.state not in self._states or record.created_at > self._at.before:
            return False
        if self._wanted.name and not _has_name(record, self._wanted.name):
            return False
        if (key := self._wanted.key) and key not in keys_of(record) and not began_with_key(record, key):
            return False
        if group is not None and group != self._decoder.error_group(record):
            return False
        failure = self._decoder.failure(record) if error or text else None
        if error is not None and not (failure and error in (failure.type, failure.signature)):
            return False
        if not text or text == _folded(record.id):
            return True
        # Only what is shown is searched, or a search could spell out a hidden secret.
        row = f"{name_of(record)} {self._arguments(record)}"
        if record.awaits:
            row += f" {parking_text(awaited_by(record))}"
        return text in _folded(row) or bool(failure and text in _folded(f"{failure.type}: {failure.message}"))

    def summarise(self, record: JobRecord) -> JobSummary:
        """If the match lies past the end of the preview, the preview moves to show it."""
        summary = summarise(self._decoder, record)
        if self._text and self._text not in _folded(summary.preview):
            whole = " ".join(self._arguments(record).split())
            if (at := whole.casefold().find(self._text)) >= 0:
                start, end = max(at - _BEFORE_MATCH, 0), at + _AFTER_MATCH
                summary.preview = CUT * (start > 0) + whole[start:end] + CUT * (end < len(whole))
        return summary

    def _arguments(self, record: JobRecord) -> str:
        return arguments_text(self._decoder.data(record).value)


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def exactly(name: str) -> str:
    """As `Filter.name`, this finds no longer name that ends in the same way."""
    return f'"{name}"'


def _exact(name: str) -> str | None:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] == '"' else None


def _has_name(record: JobRecord, name: str) -> bool:
    own = name_of(record)
    return own == exact if (exact := _exact(name)) else f".{own}".endswith(f".{name}")


def _name_queries(name: str | None) -> list[Query]:
    """A replaced job is stored as `COLLECT`, and so is looked for there too."""
    if name is None:
        return [Query()]
    own = Query(name=exact) if (exact := _exact(name)) else Query(short_name=name)
    return [own] if exact == COLLECT or f".{COLLECT}".endswith(f".{name}") else [own, Query(name=COLLECT)]


def search(
    app: Chervil,
    wanted: Filter,
    limit: int = 50,
    cursor: str | None = None,
    states: Sequence[State] = STATES,
    shown: Sequence[str] = (),
) -> Found:
    """Returns up to `limit` matches, or those found in 50 ms. Pass `Found.cursor` for the next page.

    To fill a short page instead, also pass its jobs' ids as `shown`.
    """
    limit = units.whole_number("limit", limit, 1, MAX_BATCH_JOBS)
    deadline = time.monotonic() + SEARCH_SECONDS
    scan = Scan(app, wanted, cursor, states)
    earlier = app.client.records([units.name("A job's id", key) for key in shown[:limit]]) if shown else []
    records = {record.id: record for record in earlier if record and scan.matches(record)}
    while not scan.is_done and len(records) < limit:
        records |= {record.id: record for record in scan.step(limit - len(records))}
        if time.monotonic() > deadline:
            break
    return Found([scan.summarise(record) for record in records.values()], scan.cursor)


def count_states(
    app: Chervil, wanted: Filter, seconds: float | None = _COUNT_SECONDS
) -> census.Counted[dict[State, int]]:
    """Counts the matches in each state, whichever state the filter names."""
    wanted = structs.replace(wanted, state=None)
    if (known := known_counts(app, wanted)) is not None:
        return census.Counted(known, True)

    def count() -> census.Count[dict[State, int]]:
        counts: Counter[State] = Counter()
        scan, read = Scan(app, wanted), lambda: dict(counts)
        for page in scan:
            counts.update(record.state for record in page)
            yield read
        yield read

    return census.take(app, wanted, count, seconds, _LEAST_COUNTED)


def known_counts(app: Chervil, wanted: Filter, may_wait: bool = True) -> dict[State, int] | None:
    """The matches by state, if they can be counted without reading them."""
    if wanted != Filter(state=wanted.state, queue=wanted.queue, error_group=wanted.error_group):
        return None
    if wanted.error_group is None:
        counts = app.client.store.count(wanted.queue) if may_wait or wanted.queue else recent_counts(app)
        return None if counts is None else dict(sum(map(Counter, counts.values()), Counter[State]()))
    try:
        dead = dead_letters(app, wanted.queue)
    except NoSuchQueue:
        return {}
    found = [group.count for group in dead.groups if group.id == wanted.error_group]
    return {State.FAILED: found[0]} if found and dead.is_whole else None


def known_total(app: Chervil, action: Action, wanted: Filter, may_wait: bool = True) -> int | None:
    """How many matches the action fits, if `known_counts` has any."""
    if not (counts := known_counts(app, wanted, may_wait)):
        return None
    return sum(counts.get(state, 0) for state in action.states if wanted.state in (None, state))


def matching(app: Chervil, wanted: Filter) -> Iterator[JobRecord]:
    """Yields the raw record of every match, with no time limit and no secret hidden."""
    for page in Scan(app, wanted):
        yield from page


def _checked(wanted: Filter) -> Filter:
    given = {field: value for field, value in structs.asdict(wanted).items() if value is not None}
    for field, value in given.items():
        units.name(field, value)
    if wanted.text is not None and not wanted.text.strip():
        raise InvalidOption("text takes something to search for, and not only spaces.")
    return structs.replace(wanted, state=wanted.state and units.member("state", wanted.state, State))


def _decode(cursor: str) -> _Position:
    try:
        return msgspec.msgpack.decode(urlsafe_b64decode(cursor), type=_Position)
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidOption("This cursor is not from a search. Start again without one.") from error
