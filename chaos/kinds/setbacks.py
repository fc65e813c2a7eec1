"""Jobs that fail, retry, run out of time or are revoked."""

import time

from chaos.app import Witness, app
from chaos.kinds.base import Expected, Kind, insist

NEVER = 3_600


@app.task(throws=(ValueError,))
def fail(number):
    with Witness(number):
        raise ValueError(number)


@app.task(autoretry_for=(OSError,), max_retries=2, default_retry_delay=0.05, throws=(OSError,))
def falter(number, failures):
    with Witness(number) as run:
        if run.attempt < failures:
            raise OSError(number)
        return run.answer(2 * number)


@app.task
def hang(number):
    with Witness(number):
        while True:
            time.sleep(0.01)  # in short naps, since a thread hears of a soft limit only between calls


class Failing(Kind):
    task = fail
    size = 20

    def expected(self, job):
        return Expected("failed", "ValueError")


class Retrying(Kind):
    """Fails once, twice, or more often than it may."""

    size = 21

    def send(self, numbers):
        return list(falter.delay_many([(number, 1 + number % 3) for number in numbers]).ids)

    def expected(self, job):
        failures = 1 + job.number % 3
        if failures > falter.max_retries:
            return Expected("failed", "OSError", falter.max_retries)
        return Expected("completed", 2 * job.number, failures)


class SoftTimeLimit(Kind):
    task = hang
    size = 1
    must_run = False  # the limit may come before its first line

    def send(self, numbers):
        return self.send_many(numbers, soft_time_limit=0.05)

    def expected(self, job):
        return Expected("failed", "SoftTimeLimitExceeded")


class HardTimeLimit(Kind):
    task = hang
    size = 1
    must_run = False
    kills_its_child = True

    def send(self, numbers):
        return self.send_many(numbers, time_limit=0.3)

    def expected(self, job):
        return Expected("failed", "TimeLimitExceeded")


class Revoked(Kind):
    task = fail
    size = 20
    must_run = False

    def send(self, numbers):
        ids = self.send_many(numbers, countdown=NEVER)
        insist(lambda: app.control.revoke(ids))
        return ids

    def expected(self, job):
        return Expected("cancelled", "TaskRevokedError")

    def check(self, jobs):
        return (f"It ran although it was revoked: {job}" for job in jobs if job.runs)


class Terminated(Kind):
    """Revoked just after it was sent, so that it may be waiting, claimed or running."""

    task = hang
    size = 1
    must_run = False
    kills_its_child = True
    expected = Revoked.expected

    def send(self, numbers):
        ids = self.send_many(numbers, priority=9)
        time.sleep(0.05)
        insist(lambda: app.control.revoke(ids, terminate=True))
        return ids
