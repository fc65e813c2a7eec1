"""Which ticks fire, and whose version of an entry counts. Pure functions of a stored state and the time."""

from __future__ import annotations

import math
from collections.abc import Collection
from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import replace

from chervil.beat.entries import Entry, Missed
from chervil.schedules import MIN_INTERVAL, Timetable, crontab

MAX_TICKS_AT_ONCE = 100
_REMEMBERED_VERSIONS = 8


class Standing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where an entry stands. This is a stored format, and every write to it is a checked swap.

    It is not signed, so nothing in it decides what a job runs.
    """

    version: str  # of the entry, so that whoever holds another one fires nothing
    timing: str
    is_from_code: bool
    former_versions: tuple[str, ...] = ()
    since: float  # when this timing began
    next_tick: float | None  # for a schedule that must be asked, when to ask
    last_tick: float | None = None  # that made a job
    last_job_id: str | None = None
    fired: int = 0
    skipped: int = 0
    last_skipped_tick: float | None = None
    last_run_at: float | None = None  # for `is_due`, and so on the schedule's own clock
    requested_job_id: str | None = None  # for a run outside the schedule
    error: str | None = None
    # For listings, which have neither the code nor the keys
    task: str
    schedule: str
    timezone: str

    @property
    def due_at(self) -> float:
        if self.requested_job_id:
            return -math.inf
        return math.inf if self.next_tick is None else self.next_tick


class Leeway(Struct, frozen=True):
    grace: float  # a tick that is later than this was missed
    crontab_deadline: float | None = None  # Celery's: a crontab's tick that is later than this is skipped


class Decision(Struct, frozen=True):
    ticks: list[float]  # each gets a job
    next_tick: float | None
    skipped: int = 0
    last_skipped_tick: float | None = None
    last_run_at: float | None = None


def digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def adopt(old: Standing | None, entry: Entry, version: str, is_from_code: bool, now: float) -> Standing:
    """Puts a version in force. Its history stays, and so does its next tick unless its timing changed."""
    timetable = entry.timetable
    new = Standing(
        version=version,
        timing=digest(entry.timing),
        is_from_code=is_from_code,
        since=now,
        next_tick=timetable.first_tick(now, entry.zone) if timetable else now,
        task=entry.task,
        schedule=repr(entry.schedule)[:500],
        timezone=str(entry.zone),
    )
    if old is None:
        return new
    if old.timing == new.timing:
        new = replace(new, since=old.since, next_tick=old.next_tick, last_run_at=old.last_run_at)
    history = ("last_tick", "last_job_id", "fired", "skipped", "last_skipped_tick", "requested_job_id")
    return replace(
        new,
        former_versions=(*old.former_versions, old.version)[-_REMEMBERED_VERSIONS:],
        **{field: getattr(old, field) for field in history},
    )


def may_take_over(standing: Standing | None, version: str, is_starting: bool, held: Collection[str]) -> bool:
    """Whether a version in code replaces the one in force. `held` has those of the live schedulers.

    One that was never seen does so at once. A former one waits until nobody holds its successor: so an
    old scheduler that restarts during a deploy changes nothing, and a rollback still takes effect.
    """
    if standing is None:
        return True
    if standing.version == version or not standing.is_from_code:
        return False
    return (is_starting and version not in standing.former_versions) or standing.version not in held


def due_ticks(entry: Entry, timetable: Timetable, first: float, now: float, leeway: Leeway) -> Decision:
    """`first` is the oldest tick that has not been dealt with."""
    if entry.missed is Missed.ALL or now - first <= leeway.grace:
        ticks: list[float] = []
        tick: float | None = first
        while tick is not None and tick <= now and len(ticks) < MAX_TICKS_AT_ONCE:
            ticks.append(tick)
            tick = timetable.tick_after(tick, entry.zone)
        return Decision(ticks, tick)
    zone = entry.zone
    latest = timetable.last_tick(first, now, zone)
    ticks = [latest] if now - latest <= _deadline(entry, leeway) else []
    following = timetable.tick_after(latest, zone)
    if ticks == [first]:
        return Decision(ticks, following)
    last_skipped = timetable.last_tick(first, latest - MIN_INTERVAL / 2, zone) if ticks else latest
    return Decision(ticks, following, timetable.count_ticks(first, last_skipped, zone), last_skipped)


def _deadline(entry: Entry, leeway: Leeway) -> float:
    if entry.missed is Missed.SKIP:
        return leeway.grace
    if isinstance(entry.schedule, crontab) and leeway.crontab_deadline is not None:
        return leeway.crontab_deadline
    return math.inf


def without_overlap(decision: Decision, is_running: bool) -> Decision:
    """Lets the last tick fire, unless the entry's previous job has not ended."""
    cut = len(decision.ticks) if is_running else len(decision.ticks) - 1
    if not (dropped := decision.ticks[:cut]):
        return decision
    skipped = decision.skipped + len(dropped)
    return replace(decision, ticks=decision.ticks[cut:], skipped=skipped, last_skipped_tick=dropped[-1])


def advance(standing: Standing, decision: Decision, last_job_id: str | None) -> Standing:
    return replace(
        standing,
        next_tick=decision.next_tick,
        last_tick=decision.ticks[-1] if decision.ticks else standing.last_tick,
        last_job_id=last_job_id or standing.last_job_id,
        fired=standing.fired + len(decision.ticks),
        skipped=standing.skipped + decision.skipped,
        last_skipped_tick=decision.last_skipped_tick or standing.last_skipped_tick,
        last_run_at=decision.last_run_at or standing.last_run_at,
        requested_job_id=None,
        error=None,
    )
