"""What unique keys and group keys cost, against plain jobs."""

from collections.abc import Iterator

from bench.races import RATE, Entry, Reading, run_all, steady_rate

JOBS = 100_000
BLOCKED = 1_000_000
SHARE = "% of plain"
KINDS = {"plain": None, "a unique key each": "unique_key", "1,000 group keys": "group_key"}


def keyed(entry: Entry) -> Iterator[Reading]:
    plain: dict[str, float] = {}
    for kind, keys in KINDS.items():
        with entry.trial() as trial:
            trial.enqueue(100, bulk=True, keys=keys)
            rates = {"bulk add": trial.enqueue(JOBS, bulk=True, keys=keys)}
            trial.check_stored()
            rates["drain"] = steady_rate(run_all(trial), trial.sent)
        for step, rate in rates.items():
            yield Reading(rate, RATE, f"{step}, {kind}")
            if keys:
                yield Reading(100 * rate / plain[step], SHARE, f"{step}, {kind}, share")
        plain = plain or rates


def behind_a_blocked_key(entry: Entry) -> Iterator[Reading]:
    for blocked in (0, BLOCKED):
        with entry.trial() as trial:
            trial.enqueue(blocked, bulk=True, keys="blocked")
            trial.sent = 0  # none of those will run
            trial.enqueue(JOBS, bulk=True, keys="group_key")
            rate = steady_rate(run_all(trial), trial.sent)
        yield Reading(rate, RATE, f"{blocked:,} blocked")
