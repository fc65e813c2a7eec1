"""Workflows, timed from building the first signature to holding the last value."""

from collections.abc import Iterator

import redis

from bench.races import MILLISECONDS, RATE, Entry, Reading
from bench.trial import Trial, TrialFailed

WARM_UP_JOBS = 50


def race(entry: Entry, shape: str, size: int) -> Iterator[Reading]:
    with entry.trial() as trial:
        trial.start_workers()
        _run(trial, shape, WARM_UP_JOBS)
        yield Reading(_run(trial, shape, size), RATE)


def growth(entry: Entry, shape: str, size: int) -> Iterator[Reading]:
    """A tenth of the size, then the whole. If cost is linear, the figures for a step are alike."""
    for steps in (size // 10, size):
        with entry.trial() as trial, redis.Redis.from_url(trial.url) as server:
            trial.start_workers()
            _run(trial, shape, WARM_UP_JOBS)
            before = server.info("memory")["used_memory"]
            server.config_set("slowlog-log-slower-than", 1000)
            server.config_set("slowlog-max-len", 100_000)
            yield Reading(_run(trial, shape, steps), RATE, f"{steps:,} steps")
            stored = server.info("memory")["used_memory"] - before
            yield Reading(stored / steps, "bytes", f"a step, of {steps:,}")
            slowest = max((call["duration"] for call in server.slowlog_get(-1)), default=1000)
            yield Reading(slowest / 1000, MILLISECONDS, f"longest call, {steps:,} steps")


def _run(trial: Trial, shape: str, size: int) -> float:
    done = trial.ask("workflow", shape=shape, size=size)
    if not done["is_right"]:
        raise TrialFailed(f"the {shape} of {size:,} gave a wrong value")
    trial.sent += size
    trial.check_executed()
    return size / done["seconds"]
