"""The rules for ticks, on every store, under a clock that the test moves."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from chervil.beat.entries import MAX_TICKS_AT_ONCE, read_entry
from chervil.beat.scheduler import Scheduler
from chervil.schedules import BaseSchedule, crontab
from chervil.store.records import Outcome, OutcomeKind

HOUR, DAY = 3_600, 86_400


def entry(schedule, task="report", **fields):
    return {"task": task, "schedule": schedule, **fields}


def finish_jobs(world):
    store = world.app.client.store
    store.settle(
        [
            Outcome(job.id, job.token, OutcomeKind.COMPLETE, b"0")
            for job in store.claim(["default"], 9, 9).jobs
        ]
    )


@pytest.mark.parametrize(
    ("zone", "day", "odd_time", "fires_at"),
    [
        ("America/New_York", "2031-03-09", (30, 2), "03:00:00-04:00"),
        ("America/New_York", "2031-11-02", (30, 1), "01:30:00-04:00"),
        ("Europe/Berlin", "2031-03-30", (30, 2), "03:00:00+02:00"),
        ("Europe/Berlin", "2031-10-26", (30, 2), "02:30:00+02:00"),
        ("Australia/Lord_Howe", "2031-10-05", (15, 2), "02:30:00+11:00"),
        ("Australia/Lord_Howe", "2031-04-06", (45, 1), "01:45:00+11:00"),
    ],
)
def test_clock_changes(world, zone, day, odd_time, fires_at):
    local = ZoneInfo(zone)
    world.now = datetime.fromisoformat(day).replace(tzinfo=local).timestamp()
    schedules = {
        "noon": crontab(0, 12),
        "noon string": "0 0 12 * * *",
        "odd": crontab(*odd_time),
        "odd string": "{} {} * * *".format(*odd_time),
        "hourly": crontab(0),
    }
    scheduler = world.scheduler({name: entry(each, name) for name, each in schedules.items()}, timezone=zone)
    for _ in range(4 * 16):
        world.pass_time(HOUR / 4, scheduler)

    def local_times(name):
        return [tick.astimezone(local).isoformat().removeprefix(f"{day}T") for tick in world.ticks(name)]

    assert [text[:8] for text in local_times("noon") + local_times("noon string")] == ["12:00:00"] * 2
    assert local_times("odd") == local_times("odd string") == [fires_at]
    if zone != "Australia/Lord_Howe":  # whose change is half an hour
        gaps = [later - sooner for sooner, later in pairwise(world.ticks("hourly"))]
        assert gaps == [timedelta(hours=1)] * 15


def test_a_weekly_entry_that_is_restarted_daily_fires_on_day_seven(world):
    fired = []
    for _ in range(9):
        world.scheduler({"weekly": entry(timedelta(weeks=1))}).close()
        fired.append(len(world.ticks()))
        world.pass_time(DAY)
    assert fired == [0] * 7 + [1, 1]


@pytest.mark.parametrize("schedule", [HOUR, "0 * * * *"])
def test_three_missed_runs(world, schedule):
    entries = {missed: entry(schedule, missed, missed=missed) for missed in ("skip", "latest", "all")}
    entries["default"] = entry(schedule, "default")
    world.scheduler(entries).close()
    world.pass_time(3.5 * HOUR)
    scheduler = world.scheduler(entries)
    hours = {name: [tick.hour for tick in world.ticks(name)] for name in entries}
    assert hours == {"skip": [], "latest": [3], "all": [1, 2, 3], "default": [3]}
    assert [world.info(name).skipped for name in entries] == [3, 2, 0, 2]
    assert world.info("latest").last_skipped_tick.hour == 2
    world.pass_time(HOUR / 2, scheduler)
    assert [world.ticks(name)[-1].hour for name in entries] == [4] * 4


def test_a_short_delay_misses_nothing(local):
    local.pass_time(5, local.scheduler({"often": entry(1, missed="skip")}))
    assert [tick.second for tick in local.ticks()] == [1, 2, 3, 4, 5]


def test_celerys_starting_deadline_skips_a_late_crontab(local):
    scheduler = local.scheduler({"hourly": entry(crontab(0))}, beat_cron_starting_deadline=600)
    local.pass_time(HOUR + 601, scheduler)
    local.pass_time(HOUR - 2, scheduler)
    assert [tick.hour for tick in local.ticks()] == [2]


def test_a_long_backlog_is_worked_off_in_bounded_steps(world):
    scheduler = world.scheduler({"backlog": entry(1, missed="all"), "other": entry(250, "other")})
    world.now += 250
    assert scheduler.step() == 0
    assert (len(world.ticks("report")), len(world.ticks("other"))) == (MAX_TICKS_AT_ONCE, 1)
    world.pass_time(0, scheduler)
    assert len(world.ticks("report")) == len(set(world.ticks("report"))) == 250


def test_with_overlap_off_a_tick_during_a_run_is_skipped_and_recorded(world):
    scheduler = world.scheduler({"slow": entry(60, overlap=False), "free": entry(60, "free")})
    for _ in range(2):
        world.pass_time(60, scheduler)
    info = world.info("slow")
    assert (info.fired, info.skipped, info.last_tick.minute, info.last_skipped_tick.minute) == (1, 1, 1, 2)
    finish_jobs(world)
    world.pass_time(60, scheduler)
    assert [tick.minute for tick in world.ticks("report")] == [1, 3]
    assert len(world.ticks("free")) == 3


def test_a_scheduler_that_loses_the_race_adds_nothing(world):
    entries = {"raced": entry(60)}
    winner, loser = world.scheduler(entries), world.scheduler(entries)
    send = loser._send
    loser._send = lambda *tick: (winner.step(), send(*tick))[1]
    world.pass_time(60, loser)
    assert len(world.ticks()) == world.info("raced").fired == 1


def test_a_rolling_deploy_and_its_rollback(world):
    old_code = {"job": entry("0 * * * *", args=["old"]), "kept": entry(HOUR, "kept")}
    new_code = old_code | {"job": entry("30 * * * *", args=["new"])}

    def run_an_hour(*schedulers):
        before = len(world.calls("report"))
        for _ in range(2):
            world.pass_time(HOUR / 2, *schedulers)
        return [args for _, (args, _), _ in world.calls("report")[before:]]

    old = world.scheduler(old_code)
    assert run_an_hour(old) == [["old"]]
    new = world.scheduler(new_code, worker_lease=DAY)
    assert run_an_hour(old, new) == [["new"]]
    old.close()
    old = world.scheduler(old_code)
    assert run_an_hour(old, new) == [["new"]]
    new.close()
    world.pass_time(0, old)
    assert run_an_hour(old) == [["old"]]
    assert [tick.hour for tick in world.ticks("kept")] == [1, 2, 3, 4]


def test_a_scheduler_neither_fires_nor_deletes_the_entries_of_other_code(world):
    world.scheduler({"theirs": entry(60, "theirs")}).close()
    world.pass_time(60, world.scheduler({"ours": entry(60, "ours")}))
    assert [name for name, *_ in world.calls()] == ["ours"]
    listed = [(each.name, each.is_from_code, each.has_scheduler) for each in world.app.list_crons()]
    assert listed == [("ours", True, True), ("theirs", True, False)]


def test_an_entry_that_cannot_be_sent_stops_no_other(world, caplog):
    class Broken(BaseSchedule):
        def is_due(self, last_run_at):
            raise RuntimeError("no database")

    entries = {
        "argument": entry(60, args=[object()]),
        "option": entry(60, options={"colour": "red"}),
        "schedule": entry(Broken()),
        "good": entry(60, "good"),
    }
    scheduler = world.scheduler(entries)
    for _ in range(2):
        world.pass_time(60, scheduler)
    assert [name for name, *_ in world.calls()] == ["good"] * 2
    assert [each.name for each in world.app.list_crons() if each.error] == ["argument", "option", "schedule"]
    assert caplog.text.count("no database") == 1


def test_a_custom_schedule_is_asked_once_for_the_whole_fleet(world):
    class WhenDirty(BaseSchedule):
        def __init__(self):
            self.is_dirty, self.asked = False, []

        def now(self):
            return datetime.fromtimestamp(world.now, UTC)

        def is_due(self, last_run_at):
            self.asked.append(last_run_at.minute)
            return self.is_dirty, 60

    custom = WhenDirty()
    schedulers = [world.scheduler({"custom": entry(custom)}) for _ in range(2)]
    for custom.is_dirty in (True, True, False):
        world.pass_time(60, *schedulers)
    assert [tick.minute for tick in world.ticks()] == [1, 2]
    assert custom.asked == [0, 0, 1, 2]


def test_a_schedule_whose_own_clock_is_ahead_fires_once(local):
    hourly = crontab(0, nowfun=lambda: datetime.fromtimestamp(local.now + 30, UTC))
    scheduler = local.scheduler({"hourly": entry(hourly)})
    for seconds in (HOUR - 30, 600):
        local.pass_time(seconds, scheduler)
    assert len(local.ticks()) == 1


def test_a_thousand_entries_take_few_calls_and_an_idle_pass_reads_one_key(world):
    entries = {f"entry {number}": entry(60, args=[number]) for number in range(1_000)}
    scheduler = world.scheduler(entries, worker_lease=DAY)
    store, calls = scheduler.app.client.store, []
    for verb in ("add", "entries"):
        real = getattr(store, verb)
        setattr(store, verb, lambda *args, real=real: (calls.append(args), real(*args))[1])
    world.pass_time(1, scheduler)
    calls.clear()
    world.pass_time(1, scheduler)
    assert calls == [("schedule-revision", ["revision"])]
    world.pass_time(58, scheduler)
    assert len(calls) < 20
    assert sorted(args[0] for _, (args, _), _ in world.calls()) == list(range(1_000))


def test_entries_and_sending_can_be_replaced(local):
    sent, entries = [], {"row": read_entry(local.app, "row", entry(60))}
    scheduler = Scheduler(local.app, lambda: entries, lambda entry, _, tick: sent.append(tick) or [])
    assert scheduler.progressed_at is None
    for seconds in (0, 60):
        local.pass_time(seconds, scheduler)
    entries = {}
    local.pass_time(60, scheduler)
    assert [datetime.fromtimestamp(tick, UTC).minute for tick in sent] == [1]
    assert local.calls() == []
    assert scheduler.progressed_at is not None
