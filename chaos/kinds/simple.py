"""Jobs that succeed, and have no ties to others."""

import asyncio
import os
import time

from chaos.app import Witness, app
from chaos.clock import STEP
from chaos.history import LONGEST_RUN
from chaos.kinds.base import CLOCK_ERROR, Expected, Kind


@app.task
def double(number, seconds=0):
    with Witness(number) as run:
        if seconds:
            time.sleep(seconds)
        return run.answer(2 * number)


@app.task
async def double_later(number, seconds=0):
    with Witness(number) as run:
        await asyncio.sleep(seconds)
        return run.answer(2 * number)


@app.task(acks_late=False)
def double_once(number):
    return double.run(number, 0.005)


@app.task
def carry(number, ballast):
    return double.run(number) | {"ballast": ballast}


class Plain(Kind):
    task = double


class Prioritised(Kind):
    task = double

    def send(self, numbers):
        return self.send_many(numbers, queue="other", priority=numbers.start % 3 - 1)


class IgnoreResult(Kind):
    task = double

    def send(self, numbers):
        return self.send_many(numbers, ignore_result=True)

    def expected(self, job):
        return Expected("gone")


class Unheard(IgnoreResult):
    """Only a lost reply sends these. They go first, so that they have gone before the resend."""

    size = 0

    def send(self, numbers):
        return self.send_many(numbers, ignore_result=True, priority=9)


class Bulky(Kind):
    """Only a slow link sends one. Its argument and its result each take over a lease to pass."""

    size = 0
    ballast_bytes = 1_200_000

    def send(self, numbers):
        calls = [(number, os.urandom(self.ballast_bytes)) for number in numbers]
        return list(carry.delay_many(calls, priority=9).ids)


class Async(Kind):
    size = 100

    def send(self, numbers):
        async def send_all():
            calls = (double_later.adelay(number, number % 5 * 0.01) for number in numbers)
            return await asyncio.gather(*calls)

        return [result.id for result in asyncio.run(send_all())]


class Slow(Kind):
    """Holds up the jobs that were claimed behind it, and is likely to be running when a fault comes."""

    size = 4

    def send(self, numbers):
        return [double.delay(number, 0.2).id for number in numbers]


class OutlastsLease(Kind):
    size = 2

    def send(self, numbers):
        return [double_later.delay(number, LONGEST_RUN).id for number in numbers]


class Delayed(Kind):
    task = double
    size = 50
    countdown = 1.0

    def send(self, numbers):
        return self.send_many(numbers, countdown=self.countdown, expires=10 * STEP)

    def check(self, jobs):
        for job in jobs:
            due_at = job.sent.began + self.countdown - CLOCK_ERROR
            if job.runs and job.runs[0].started < due_at and not job.met_a_leap:
                yield f"It started before it was due: {job}"


class Expiring(Kind):
    """Expires only if the store's own clock leaps, whatever those of producers and workers do."""

    task = double
    size = 20

    def send(self, numbers):
        return self.send_many(numbers, queue="expiring", expires=STEP / 2)

    def expected(self, job):
        if job.ending.state == "cancelled" and job.ending.ended_at > job.ending.created_at + STEP / 2:
            return Expected("cancelled", "TaskRevokedError")
        return super().expected(job)


class AtMostOnce(Kind):
    task = double_once
    size = 30
    max_losses = 1
