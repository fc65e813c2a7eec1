"""Jobs that succeed, and have no ties to others."""

import asyncio
import time

from chaos.app import Witness, app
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
        return self.send_many(numbers, countdown=self.countdown)

    def check(self, jobs):
        for job in jobs:
            if job.runs and job.runs[0].started < job.sent.began + self.countdown - CLOCK_ERROR:
                yield f"It started before it was due: {job}"


class AtMostOnce(Kind):
    task = double_once
    size = 30
    max_losses = 1
