"""What every store does. Python decides; a store applies a batch atomically.

One routine in each store, `make_ready`, says where a live job goes. In this order, it is:

1. blocked, while it waits for parents;
2. delayed, until it is due;
3. blocked in its group's line, if it has a `group_key` and the line has not let it out;
4. waiting: in its queue's ready index, by priority and then by when it got there.

A line holds jobs in the order in which they joined, and lets out as many as its concurrency: one,
for a group with no limits set. A job keeps its place in a group until it ends, through retries. A
line with no concurrency limit lets out a few jobs, and one more as each is claimed, which makes
keys take turns. A task with limits has a line too. A job joins that when a claim first meets it
(so that limits hold for jobs that are already stored) and leaves it whenever it stops being active.
Rates are charged at the claim; a job that its line's rate refuses is delayed, and keeps its place.
The line of a `turn_key` stands for one place in its owner's line: it lets out one job, if the owner limits
concurrency at all, and its starts are charged to the owner's rate. No order depends on the clock.
Where a group's concurrency is above 1, a job that comes back with a delay gives up its place.

A job states its cost in named limits with `use_tag`. A claim charges all of them or none, and a
concurrency is held while the job is active. A job that does not fit waits for one limit, in a lane for
its queue and priority. The first `FRONT_SIZE` jobs of each lane are the limit's front: they are delayed
until they fit, or blocked until a job ends, and the rest are blocked in line. The front goes by priority
and then by arrival, and each job's cost is set aside from those behind it, so a costly job is not starved.
A lane whose jobs no worker comes for sets nothing aside from other lanes. A job whose limit is not set,
or is smaller than its cost, is claimed with a `misfit` and charges nothing.

One routine, `end`, ends a job in any way. In one step it records the outcome, frees the job's lines
and unique key, and fires its edges. What does not fit in one call is marked, and `tick` goes on with
it; until then the job's id cannot be used again. A job that ends early drops its unfired edges.
Where one call frees several jobs for different reasons, or ends several parents of one job, a store
may take them in any order; and a line may move up at once or when the call ends.

A record is removed `keep` (or, if failed, `keep_dead`) seconds after it ends. Jobs of a workflow go
together, that long after the last of them ends: `keep_dead` if any is a dead letter. A record
or a workflow that a live job has among its parents is spared, each time for `keep` or a second.

A store is safe across threads and forks, and connects on first use. A call that cannot reach the
server tries again until `StoreOptions.timeout`, then raises `StoreUnavailable`. A transfer that
keeps moving has no time limit.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from chervil.exceptions import StoreError
from chervil.store.credentials import Credentials
from chervil.store.records import (
    Append,
    Change,
    Claim,
    ClaimedJob,
    Entry,
    JobRecord,
    Limits,
    NewJob,
    Notice,
    Notification,
    Outcome,
    Page,
    Query,
    Report,
    SavedJob,
    Scope,
    Span,
    State,
    Swap,
    Terms,
)

Topic = Literal["work", "jobs"]


class StoreOptions(Struct, frozen=True, kw_only=True):
    timeout: float = 8.0  # for the retries of a call; each try gives up after half of it in silence
    pool_size: int = 10  # connections of one process, apart from listeners
    backoff: float = 0.05  # before the second retry (the first is at once); doubles, with jitter
    backoff_max: float = 1.0
    create: bool = True  # whether a store that does not exist yet is set up, or is an error
    accept_risks: bool = False  # whether jobs are added to a server whose settings can evict them
    credentials: Credentials | None = None  # asked for each new connection, in place of the URL's password
    listen_url: str | None = None  # where PostgreSQL's listeners connect, past a transaction pooler


class Listener(Protocol):
    """A subscription to notifications, for one thread. After any error, close it and listen again."""

    def fileno(self) -> int:
        """Becomes readable when `read` has something."""

    def read(self) -> Notification:
        """All that has arrived, without blocking.

        Call it every few seconds even if nothing is readable: that is how it finds out that its
        connection has gone silent, and raises `StoreUnavailable`.
        """

    def close(self) -> None: ...


@runtime_checkable
class CarriesCalls(Protocol):
    """A listener whose connection can also take calls, on a server where connections are few."""

    def carrying(self) -> AbstractContextManager[None]:
        """Sends this thread's calls to the store over the listener's connection.

        Do not poll or read the listener meanwhile. Afterwards read it first, since a call may have taken in
        notifications. It can be closed at any time.
        """

    def spare_connections(self) -> None:
        """From now on the store's other calls share one connection, and open more only behind a slow call."""


class Offers(Protocol):
    """One worker's claims, where an empty one can wait in the store. It makes one call at a time."""

    @property
    def is_open(self) -> bool:
        """Whether the store may hand it a job. The worker must then `take` that, claim again or withdraw."""

    def listen(self) -> Listener:
        """Hears "work", and the job that is `handed` to this worker."""

    def begin_claim(
        self,
        queues: Sequence[str],
        limit: int,
        lease: float,
        free_slots: int,
        unbuffered: Collection[str],
        seconds: float,
    ) -> Claim:
        """Withdraws and claims. If it finds nothing, it offers to take one job added within `seconds`."""

    def withdraw(self) -> None:
        """Ends the offer. A job that was handed over and not taken is released."""

    def take(self, job: ClaimedJob) -> float | None:
        """The monotonic time from which the job's lease counts, or None if its offer was withdrawn."""


class Source(Protocol):
    """All that a worker needs from wherever its jobs come from."""

    @property
    def location(self) -> str:
        """Where this is, fit for a log: no password, and a file's absolute path."""

    def claim(
        self,
        queues: Sequence[str],
        limit: int,
        lease: float,
        free_slots: int | None = None,
        unbuffered: Collection[str] = (),
    ) -> Claim:
        """Leases up to `limit` jobs from the heads of `queues`, in turn, under a new random token.

        Jobs that have come due are made ready first. A queue's limits shrink what it gives. A job
        that has been lost before, or whose name is in `unbuffered`, must start at once: it is only
        among the first `free_slots` jobs (all, if None), and further on its queue gives no more.
        """

    def settle(self, outcomes: Sequence[Outcome]) -> list[str]:
        """Applies outcomes, and returns the ids of those whose token was stale, which change nothing.

        The caller keeps within the bounds of a batch. An outcome that was applied just before its reply
        was lost may be reported as stale.
        """

    def renew(self, tokens: Mapping[str, int], lease: float) -> dict[str, Notice]:
        """Extends the leases of these job ids. One that has run out but is not yet reaped counts too."""

    def listen(self, topic: Topic) -> Listener:
        """Notifications from now on: "work" has `queues` and `notices`, and "jobs" has `jobs`."""

    def close(self) -> None:
        """Closes idle connections. A later call opens new ones."""


class Store(Source, Protocol):
    def listen(self, topic: Topic, *more: Topic) -> Listener:
        """One connection can hear several topics."""

    def claim(
        self,
        queues: Sequence[str],
        limit: int,
        lease: float,
        free_slots: int | None = None,
        unbuffered: Collection[str] = (),
    ) -> Claim:
        return self.begin_claim(queues, limit, lease, free_slots, unbuffered).completed()

    def begin_claim(
        self,
        queues: Sequence[str],
        limit: int,
        lease: float,
        free_slots: int | None = None,
        unbuffered: Collection[str] = (),
    ) -> Claim:
        """As `claim`, but leaves long payloads `unread`, so that leases can be renewed while they travel."""

    def offers(self) -> Offers | None:
        """None unless an add can hand its job straight to an idle worker."""
        return None

    def add(
        self, jobs: Sequence[NewJob], swaps: Sequence[Swap] = (), connection: object = None
    ) -> dict[int, str] | None:
        """Commits `jobs` and `swaps` together; or nothing, returning None, if a swap's check fails.

        Returns the jobs that were not added, by position, each with the id of the job in its way:
        its own id if that is taken, or else the holder of its unique key. A resend after a lost reply
        knows its own jobs, and reports them as added. Raises `UnknownParent`, having added nothing,
        for a parent that is missing, or that is outside any workflow and has a `keep` of 0.

        With `connection`, the write joins the caller's open transaction. SQL stores only.
        """

    def turn(self) -> AbstractContextManager[None]:
        """Where processes write one at a time, waits briefly for the turn that the block's write will use."""
        return nullcontext()

    async def add_within(self, jobs: Sequence[NewJob], connection: object) -> dict[int, str]:
        """As `add` with `connection`, for a connection that is asynchronous."""

    def tick(self, lease: float, saw_outage: bool = False) -> bool:
        """Does a bounded amount of maintenance, and says whether more is left.

        It makes due jobs ready, takes back jobs whose lease ran out (as `OutcomeKind.LOSE`), fires marked
        edges, and removes what has expired. When no tick came for half a lease, the store may have
        been away while workers were well. For one lease it then only marks a lease that has run out, and
        takes it back if the mark is a lease old. Marks outlast silences, so callers that tick just once
        also recover jobs. A caller that `saw_outage` within the last lease takes nothing back in that time.
        """

    def has_lapsed(self, queues: Sequence[str] | None = None) -> bool:
        """Whether a lease in these queues, or in any, has run out and is not yet renewed or taken back."""

    def get(self, ids: Sequence[str], watch: bool = False) -> list[JobRecord | None]:
        """Reads records. With `watch`, listeners to "jobs" will hear when the live ones end or log."""

    def get_small(self, ids: Sequence[str], most_bytes: int) -> list[JobRecord]:
        """Those of a batch that have completed, with no report, and take about `most_bytes` each at most.

        They come in any order. A store may stop looking once it meets a larger job.
        """

    def find(self, query: Query, limit: int = 100, cursor: str | None = None) -> Page:
        """Scans a bounded number of jobs for up to `limit` matches, at most `MAX_BATCH_BYTES` of them.

        With a queue and a state, waiting jobs come in claim order, delayed ones soonest first, and
        ended ones from the last to expire to the first. Removing jobs does not disturb a scan.
        """

    def dead_span(self, queue: str, after: str | None = None, until: str | None = None) -> Span:
        """Sums up a batch of dead letters from their index alone, so that a reader knows what to read again.

        The bounds are cursors, as `find` has them for this queue's failed jobs. None is either end.
        """

    def in_use(self, field: Literal["cause", "workflow"], names: Sequence[str]) -> set[str]:
        """Those of `names` that some job has as this field, and so are worth a `find`."""

    def dependants(self, job_id: str) -> list[str]:
        """The ids of the jobs that wait for this live one. It may also list some that no longer do."""

    def count(self, queue: str | None = None, cap: int | None = None) -> dict[str, dict[State, int]]:
        """Jobs by queue and state, leaving out zeros. Counting a state may stop at `cap`."""

    def longest_waits(self, queues: Sequence[str]) -> dict[str, float]:
        """For each of these with a waiting job, the seconds since the first of them was made ready.

        It looks at a queue's lowest `MAX_WATCHED_PRIORITIES`. A store that keeps no time for that may count
        from when the job was added, was due or last started, whichever is latest.
        """

    def change(self, ids: Sequence[str], change: Change) -> list[str]:
        """Applies `change` to each job that it fits, in order, and returns their ids."""

    def append(self, ids: Sequence[str], entry: Append, connection: object = None) -> list[str]:
        """As `change`, for one batch. With `connection`, it joins the caller's transaction, as `add` does.

        PostgreSQL then returns the jobs that have not ended so far, and applies it after the commit.
        """

    async def append_within(self, ids: Sequence[str], entry: Append, connection: object) -> list[str]:
        """As `append` with `connection`, for a connection that is asynchronous."""

    def terms(self, ids: Sequence[str]) -> list[Terms | None]:
        """With a job's record and its log, all that `restore` needs."""

    def restore(self, jobs: Sequence[SavedJob]) -> list[str]:
        """Stores, in order, those whose ids are free, and returns their ids.

        An ended job is stored as it was, and fires nothing; a workflow's retention counts from now. A live
        one is made ready, at the back of its priority and of its line. If it had parents pending, it waits
        for those that are stored and live, so they must come first. If another job holds its unique key, it
        takes the key over, and waits for that job to end or for the throttle's window.
        """

    def report(self, job_id: str, token: int, meta: bytes | None, entries: Sequence[Entry] = ()) -> bool:
        """`report_many` for one job. False if the token is stale."""
        return not self.report_many([Report(job_id, token, meta, entries)])

    def report_many(self, reports: Sequence[Report]) -> list[str]:
        """Applies reports in one commit, and returns the ids of those whose token was stale.

        The caller names each job once, and keeps within the bounds of a batch. If a job's queue has
        `events` on, entries of the kind "progress" go to the queue's log too.
        """

    def read_log(
        self, of: Literal["job", "queue"], name: str, after: int = 0, limit: int = 100
    ) -> list[Entry]:
        """Entries with an id above `after`, oldest first, at most `MAX_BATCH_BYTES` of them.

        A job's log is whole and lasts as long as its record. A queue's keeps about the last 10,000
        entries, goes when `events` is turned off, and is announced to "jobs" listeners in `queues`.
        """

    def set_limits(self, scope: Scope, limits: Limits | None) -> None:
        """Replaces or removes limits. A widened line lets jobs out.

        A narrowed task limit holds from the next claim on. A narrowed group calls no job back.
        """

    def limits(self, kind: str, name: str | None = None) -> dict[Scope, Limits]:
        """The limits that are set, of one kind of scope, and of one queue or task if named."""

    def entries(self, space: str, keys: Sequence[str] | None = None) -> dict[str, bytes]:
        """The unexpired values of one space of the shared map, or of some keys in it."""

    def now(self) -> float:
        """The store's clock."""

    def check(self) -> list[Risk]:
        """Connects, and lists the server's settings and conditions that endanger jobs or speed."""


@runtime_checkable
class SharesCommits(Protocol):
    """A store whose processes take turns at the disk, so that a worker should need few commits."""

    def turn(self) -> AbstractContextManager[None]: ...

    def settle_and_claim(
        self,
        outcomes: Sequence[Outcome],
        queues: Sequence[str],
        limit: int,
        lease: float,
        free_slots: int,
        unbuffered: Collection[str],
    ) -> Claim | None:
        """Does `settle` and `begin_claim` in one commit. If an outcome is stale, or either call needs more
        than the fast path, it does nothing and returns None.
        """


class Risk(Struct, frozen=True):
    message: str  # names the cause and the fix
    is_fatal: bool = False  # a worker refuses to start, unless told to accept it


class StoreMissing(StoreError):
    """There is no store yet, and a client that may create one could do so."""

    risks: Sequence[Risk] = ()  # of the server, as `Store.check` would list them
