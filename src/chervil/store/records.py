"""What goes into a store and what comes out. Times are Unix seconds on the store's clock.

A store never reads `payload`, `options`, `result`, `meta` or an entry's `data`.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import IntEnum, StrEnum

from msgspec import Struct

from chervil.utils import units
from chervil.utils.units import FOREVER as FOREVER

FORMAT_VERSION = 1

# One call touches at most this many jobs and bytes (but one job at least), so none stalls a store.
MAX_BATCH_JOBS = 1_000
MAX_BATCH_BYTES = 4 * 2**20
PARENT_BYTES = 1_024  # what each parent of a job counts as in a claim, which must list them all

MAX_PRIORITY = 2**31 - 1  # in both directions
MAX_WATCHED_PRIORITIES = 100  # of one queue, in a search for its longest wait
MAX_KEPT_PAYLOAD = 1_024  # success drops a longer payload
MAX_SIGNALS = 10_000  # for one job
MAX_HISTORY = 100  # retries and losses past this many are counted, but get no log entry
MAX_OVERSLEEP = 5  # seconds; not 0, since a worker's idea of the store's clock may be this stale

# Of named limits; `protocol` has the rules.
FRONT_SIZE = 16  # jobs of one lane
LANE_PRIORITIES = 9  # in both directions; those further out share the last lane
LIMIT_GRACE_SECONDS = 5  # how long a limit waits for a worker to come for a job whose turn it is
LIMIT_PATIENCE_SECONDS = 60  # and at least how long for a job that waits for another limit
LIMIT_AUDIT_SECONDS = 3

SIGNAL = "signal:"  # starts the kind of a log entry that is a signal; its name follows


class State(StrEnum):
    WAITING = "waiting"
    DELAYED = "delayed"
    BLOCKED = "blocked"  # on parents, or in its line
    ACTIVE = "active"
    COMPLETED = "completed"
    FAILED = "failed"  # the dead letters
    CANCELLED = "cancelled"


STATES = tuple(State)  # stores keep a state as its position here, which Lua counts from 1
ENDED = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED})
DEAD = (State.FAILED, State.CANCELLED)  # ended, and open to a retry
UNSTARTED = (State.BLOCKED, State.DELAYED, State.WAITING)  # deleted in this order, none is let out


class When(IntEnum):
    """Which ending of a parent lets the job go on.

    Any other ending ends the job too: as failed if it needed a success, as cancelled if a failure.
    A cancelled parent counts as a failure, unless it was itself cancelled for want of a failure:
    then every job that depends on it is cancelled likewise.

    A parent can also stop a job that needs its success (`Outcome.stops`). That job is cancelled when its
    other parents have ended, unless one of them fails it, and it stops its own dependants in turn.
    """

    SUCCESS = 0
    FAILURE = 1
    ALWAYS = 2


class Edge(Struct, array_like=True, frozen=True, gc=False):
    parent: str
    when: When = When.SUCCESS


class UniqueMode(IntEnum):
    UNTIL_ENDED = 0  # held until the holder ends, or for `window` if that is set and sooner
    THROTTLE = 1  # held for `window`, whatever becomes of the holder
    DEBOUNCE = 2  # due `window` after the last repeat; once the holder is active, a repeat is a new job
    RERUN = 3  # a repeat while the holder is active is a new job, which waits for the holder to end


class Unique(Struct, array_like=True, frozen=True, gc=False):
    """A key that one job holds at a time, within its queue and name.

    Under DEBOUNCE and RERUN, a repeat gives its payload, options and `created_at` to a holder that is not
    active. One that a `Rewrite` has renamed or parked counts as active until it ends.
    """

    key: str
    mode: UniqueMode = UniqueMode.UNTIL_ENDED
    window: float | None = None


class Links(Struct, array_like=True, frozen=True, gc=False):
    """A job's links to other jobs. Most jobs have none, and cost the store nothing for them."""

    parents: tuple[Edge, ...] = ()  # distinct; each is stored already, or earlier in the same call
    workflow: str | None = None
    group_key: str | None = None
    unique: Unique | None = None
    tags: tuple[str, ...] = ()


NO_LINKS = Links()
_TURN = "chervil.turn:"


def turn_key(turn_id: str, group_key: str) -> str:
    """The key of a line for the jobs that share one place in the line of `group_key`. See `protocol`."""
    return f"{_TURN}{turn_id}:{group_key}"


def is_turn_key(group_key: str) -> bool:
    return group_key.startswith(_TURN)


def owner_key(group_key: str) -> str:
    """The key whose limits a line has: for a `turn_key` the one that it was made from, or else its own."""
    return (is_turn_key(group_key) and group_key.removeprefix(_TURN).partition(":")[2]) or group_key


USES = "chervil.uses:"
_USE = re.compile(rf"{re.escape(USES)}([0-9]+):(.+)", re.DOTALL)


def use_tag(limit: str, cost: int) -> str:
    """Says that a job uses a named limit. It is a tag because 0.1.0 keeps those when it moves a job."""
    return f"{USES}{cost}:{limit}"


def uses_in(tags: Iterable[str]) -> dict[str, int]:
    """The named limits that a job uses, with its costs."""
    return {use[2]: int(use[1]) for tag in tags if (use := _USE.match(tag))}


def without_uses(tags: Iterable[str]) -> tuple[str, ...]:
    return tuple(tag for tag in tags if not _USE.match(tag))


class NewJob(Struct, array_like=True, gc=False):
    id: str
    queue: str
    name: str
    payload: bytes
    options: bytes = b""
    priority: int = 0  # higher runs first
    keep: float = 3_600.0  # once completed or cancelled; at 0, success removes the record
    keep_dead: float = 14 * 86_400.0
    delay: float = 0.0  # counted from when it is added, or from when its last parent ends
    eta: float | None = None
    lifo: bool = False  # goes ahead of all waiting jobs of its priority
    rerun: bool = True  # whether it replaces an ended job with the same id
    links: Links | None = None
    watched: bool = False  # from the start, as by `get` with `watch`


class SourceKind(IntEnum):
    """Where a claimed job came from, which says how its payload is read."""

    STORE = 0
    BROKER = 1  # `payload` is the whole message
    EAGER = 2  # never claimed: it describes an eager call to observers


class ClaimedJob(Struct, array_like=True, gc=False):
    id: str
    token: int
    queue: str
    name: str
    payload: bytes
    options: bytes = b""
    priority: int = 0
    retries: int = 0
    losses: int = 0
    created_at: float = 0.0
    links: Links | None = None
    has_log: bool = False  # whether its log had any entry at the claim
    source: SourceKind = SourceKind.STORE
    clock_origin: float = 0.0  # the store's clock less `time.monotonic()`, if the claimer knows it
    is_internal: bool = False  # its source's own bookkeeping, which observers, events and revokes pass over
    # A named limit that can never let it start, and the highest cost that it allows: 0 if it is not set.
    misfit: tuple[str, int] | None = None

    def now(self) -> float:
        """The time on the store's clock, which no step of this machine's clock since the claim can move."""
        return self.clock_origin + time.monotonic() if self.clock_origin else units.now()


class Unread(Struct, gc=False):
    """Leased jobs whose long payloads are still in the store."""

    jobs: list[ClaimedJob]
    read: Callable[[], Collection[str]]  # fills the payloads in, and returns the ids of jobs that are gone


class Claim(Struct, gc=False):
    jobs: list[ClaimedJob]  # in the order in which to start them
    # Set when `jobs` is short of the limit and time alone will change that: seconds until a delayed
    # job is due or a rate allows more; 0 if the call merely stopped at one of its own bounds.
    retry_in: float | None = None
    unread: Unread | None = None  # only from `begin_claim`

    def completed(self) -> Claim:
        """Reads the payloads that are missing."""
        if self.unread is None:
            return self
        gone = self.unread.read()
        return Claim([job for job in self.jobs if job.id not in gone], self.retry_in)


class OutcomeKind(IntEnum):
    COMPLETE = 0  # with no `result`, the record is removed, unless it is part of a workflow
    FAIL = 1
    CANCEL = 2
    RETRY = 3  # counts a retry and logs `result`; the job goes to the back of its priority
    RELEASE = 4  # counts nothing; with no delay, the job gets its old place back
    LOSE = 5  # as RELEASE, but counts and logs a loss


class Rewrite(Struct, array_like=True, gc=False):
    """What a job turns into when it goes back to the store. None leaves a field as it is."""

    name: str | None = None
    payload: bytes | None = None
    options: bytes | None = None
    queue: str | None = None  # refused above the store for a job with a group or unique key
    priority: int | None = None
    parents: tuple[Edge, ...] | None = None  # replace the old ones, and are waited for
    # With `awaits` the job is parked: it leaves its group's line, and an `Append` of one of these kinds ends
    # its delay. There is no delay if it has a signal whose entry's id is above `seen`.
    awaits: tuple[str, ...] | None = None
    seen: int | None = None
    deadline: float | None = None  # the delay is cut to the time left until then, plus `MAX_OVERSLEEP`
    uses: tuple[str, ...] | None = None  # replace those of its tags that `use_tag` made
    leaves_group: bool = False  # it gives up its place in its group's line


class Outcome(Struct, array_like=True, gc=False):
    id: str
    token: int
    kind: OutcomeKind
    result: bytes | None = None  # the value, or the error
    delay: float = 0.0  # for RETRY and RELEASE, as is `rewrite`
    rewrite: Rewrite | None = None
    stops: tuple[str, ...] = ()  # for COMPLETE: dependants that must not run, or its own id for all of them
    # A store reads none of the rest.
    seconds: float = 0.0  # how long it ran
    sent: dict[str, int] | None = None  # by queue, the jobs that its process has added since its last outcome
    account: tuple[str, str | None] | None = None  # for events: the value or error in words, and a traceback
    effects: bytes | None = None  # what a broker must write before it acknowledges the message
    entry: Entry | None = None  # for an ending, and read by a store: the last entry of the job's log
    pauses: tuple[
        str, ...
    ] = ()  # for RELEASE, and read by a store: named limits that start nothing for `delay`


class Notice(IntEnum):
    """What the holder of a lease must know."""

    CANCEL = 1  # do not start it
    TERMINATE = 2  # stop it
    LOST = 3  # the lease is gone, and no outcome will be accepted


class JobRecord(Struct, kw_only=True, gc=False):
    id: str
    queue: str
    name: str
    state: State
    payload: bytes | None  # None once success has dropped it
    options: bytes
    priority: int
    retries: int
    losses: int
    created_at: float
    due_at: float | None = None  # while delayed
    started_at: float | None = None  # of the latest claim
    ended_at: float | None = None
    result: bytes | None = None  # the value or error of its ending; before that, of its last retry
    meta: bytes | None = None  # the latest `report`; a retry clears it
    pending: int = 0  # parents that it still waits for
    cause: str | None = None  # if a parent's ending ended it: the job at which that began
    links: Links | None = None
    awaits: tuple[str, ...] = ()  # while it is parked, and so delayed: see `Rewrite`


def attempt_number(job: ClaimedJob | JobRecord) -> int:
    """The number of its current attempt, or of its last, from 1."""
    return job.retries + job.losses + 1


class Report(Struct, gc=False):
    """What a running job says about itself: its new `meta`, unless None, and entries for its log."""

    id: str
    token: int
    meta: bytes | None = None
    entries: Sequence[Entry] = ()


class Entry(Struct, array_like=True, gc=False):
    """One line of a log. The store sets `id`, which rises within a log, and `at`.

    In a job's log the store itself writes the kinds "retry" (`data` is the error) and "lost", and
    `attempt` counts from 1. In a queue's log, the kind is the state that the job `job_id` entered.
    """

    kind: str
    data: bytes = b""
    job_id: str = ""
    attempt: int = 0
    id: int = 0
    at: float = 0.0


class Scope(Struct, frozen=True, gc=False):
    """What a set of limits applies to."""

    kind: str  # "queue", "task", "group" or "named"
    name: str  # the task's or the named limit's name, or else the queue's
    key: str | None = None  # one group key; None is every key that has no limits of its own


class Limits(Struct, array_like=True, frozen=True, gc=False):
    """A rate is in starts a second, or for a named limit in cost a second."""

    concurrency: int | None = None
    rate: float | None = None
    paused: bool = False  # queues only
    events: bool = False  # queues only: keep a log of the latest changes of state
    burst: int | None = None  # what a rate allows at once; if None, a tenth of a second's worth, or one
    # Named limits only: a cost comes back whole, `burst / rate` seconds after it was spent, and not evenly.
    is_quota: bool = False


def burst_of(rate: float, burst: int | None) -> float:
    """What a rate allows at once. See `Limits.burst`."""
    return burst or max(1.0, rate / 10)


class Swap(Struct, gc=False):
    """A write to the shared map. If `checked`, it needs the key to hold `expected` (None: nothing)."""

    space: str
    key: str
    value: bytes | None  # None deletes
    checked: bool = False
    expected: bytes | None = None
    ttl: float | None = None
    notifies: bool = False  # whether listeners to "work" then hear of `space`, as if it were a queue


class Query(Struct, frozen=True, kw_only=True, gc=False):
    """Jobs that match every field given. `queue` with `state`, `tag`, `workflow` and `cause` are indexed."""

    queue: str | None = None
    state: State | None = None
    name: str | None = None
    short_name: str | None = None  # the whole name, or what follows one of its dots
    tag: str | None = None
    workflow: str | None = None
    cause: str | None = None


class Page(Struct, gc=False):
    jobs: list[JobRecord]
    cursor: str | None  # None at the end; a short or empty page may have more after it


class Span(Struct, frozen=True, gc=False):
    """A stretch of one queue's dead letters."""

    count: int
    digest: str  # differs once a job has entered or left the stretch
    cursor: str | None  # where it was cut, if it held more than a batch


class Notification(Struct, gc=False):
    """Reasons to look at the store again. They can be lost or needless, so a slow poll backs them."""

    queues: set[str] = set()  # may have a job to claim, or a new earliest delayed job
    notices: bool = False  # `renew` may have something to say, or `tick` some edges to fire
    jobs: dict[str, JobRecord | None] = {}  # ended or logged; with the ended record, if that was cheap
    anything: bool = False  # the store cannot say what changed
    handed: ClaimedJob | None = None  # the latest that was leased to this listener's `Offers`


class Cancel(Struct, frozen=True, tag=True):
    """Ends a job that is not active. An active one is marked instead: `renew` tells its holder, and
    it ends as cancelled if it comes back to the store without having ended.
    """

    result: bytes | None = None
    terminate: bool = False


class Delete(Struct, frozen=True, tag=True):
    """Removes a job with its log, if it is in one of `states` (any, if empty). A live job is first
    ended as cancelled, so that its dependants and keys are released; its lease, if any, is lost.
    """

    states: tuple[State, ...] = ()
    spares_parents: bool = False  # leaves a job, outside any workflow, that a live job has among its parents


class Revive(Struct, frozen=True, tag=True):
    """Admits a failed or cancelled job again, with its log, at once, and with no retries or losses.

    A failed job's own error is logged as a "retry", at the time of its ending.
    It waits for its parents anew; one whose record is gone counts as met. It takes its unique key
    back. While another job holds that, the change does not fit, and the job stays as it is.
    """

    payload: bytes | None = None  # a new one


class Reschedule(Struct, frozen=True, tag=True):
    """Makes a waiting or delayed job due `delay` seconds from now, unless it is parked."""

    delay: float


class Amend(Struct, frozen=True, tag=True):
    """Alters a job that has not ended. Only the payload of an active job can change."""

    priority: int | None = None
    payload: bytes | None = None


class AddParent(Struct, frozen=True, tag=True):
    """Makes a job that still waits for parents wait for one more. A repeat changes nothing."""

    edge: Edge


class Append(Struct, frozen=True, tag=True):
    """Adds an entry to the log of a job that has not ended, and wakes the job if it awaits that kind.

    A signal does not fit a job that has `MAX_SIGNALS`.
    """

    kind: str
    data: bytes = b""
    attempt: int = 0
    is_exclusive: bool = False  # it fits only the first job that has had no signal
    is_for_dead: bool = False  # it fits failed and cancelled jobs instead
    # Of a signal that is passed on, its place among those of the replaced job, from 1. A job that has had
    # this number or a later one counts as reached and gets nothing, so a call is safe to repeat.
    number: int = 0


Change = Cancel | Delete | Revive | Reschedule | Amend | AddParent | Append


class Terms(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What a store knows about a job beyond its record."""

    keep: float
    keep_dead: float
    # These three matter only to a job that has not yet been ready.
    delay: float = 0.0
    eta: float | None = None
    lifo: bool = False
    is_let_out: bool = False  # of its group's line, where it keeps its place
    line_place: float | None = None  # while it waits in its group's line; lower goes first
    holds_key: bool = False
    key_taken_by: str | None = None  # another job that holds its key
    key_until: float | None = None  # None is for as long as the job lives
    key_name: str | None = None  # the name under which it took the key, if that has changed since
    is_averted: bool = False  # cancelled for want of a failure
    is_cancelling: bool = False  # it is running, and was asked to stop; `restore` does not read this
    has_log: bool = False
    signals: int = 0
    passed_on: int = 0  # the latest `Append.number`
    # `restore` does not read these two either.
    held_by: str | None = None  # the named limit that it waits for
    paused_until: float | None = None  # if that limit is paused


class SavedJob(Struct, omit_defaults=True, gc=False):
    record: JobRecord
    terms: Terms
    log: list[Entry] = []

    @property
    def size(self) -> int:
        record = self.record
        parts = (
            record.payload,
            record.options,
            record.result,
            record.meta,
            *(each.data for each in self.log),
        )
        return sum(len(part) for part in parts if part)
