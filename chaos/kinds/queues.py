"""Named jobs with data, served by the workers through handlers."""

import asyncio

from chaos.app import Witness, app
from chaos.kinds.base import Expected, Kind, grouped, insist, kept_to_rate, ran_at_most
from chaos.kinds.workflows import Sum, total

flows, batches, tenants = app.queue("flows"), app.queue("batches"), app.queue("tenants")
errands = app.queue("errands")


@flows.process
def add_up(job):
    with Witness(job.data, job) as run:
        return run.answer(job.data + total(child.result for child in insist(job.children)))


@batches.process(batch_size=10)
def double_each(jobs):
    answers = []
    for job in jobs:
        with Witness(job.data, job) as run:
            is_due_to_fail = job.data % 7 == 0 and not job.retries
            answers.append(OSError(job.data) if is_due_to_fail else run.answer(2 * job.data))
    return answers


@tenants.process
async def serve_tenant(job):
    with Witness(job.data, job) as run:
        await asyncio.sleep(0.02)
        return run.answer(2 * job.data)


@errands.process
def run_errand(job):
    with Witness(job.data, job) as run:
        return run.answer(2 * job.data)


class Flow(Sum):
    parents = ((), (), (0, 1), (), (2, 3))

    def send(self, numbers):
        def tree(position):
            children = [tree(child) for child in self.parents[position]]
            return {"name": "sum", "data": numbers[position], "job_id": ids[position], "children": children}

        ids = [f"flow-{number}" for number in numbers]
        flows.add_flow(**tree(-1))
        return ids


class Batched(Kind):
    """One job in seven fails once, alone in its batch."""

    size = 50

    def send(self, numbers):
        return [job.id for job in batches.add_bulk([("double", number) for number in numbers], backoff=0.05)]

    def expected(self, job):
        return Expected("completed", 2 * job.number, int(job.number % 7 == 0))


class Errands(Kind):
    """For workers and for `pull()`. Some are delayed, so as to come due after the last worker has gone."""

    size = 20

    def send(self, numbers):
        specs = [{"name": "run", "data": number, "delay": number % 4 / 2} for number in numbers]
        return [job.id for job in errands.add_bulk(specs)]


class Tenants(Kind):
    """Three keys, which every batch shares, under limits for each key and for the whole queue."""

    size = 30
    keys, key_concurrency, queue_concurrency, paced_key, rate = 3, 2, 4, 0, 25

    def send(self, numbers):
        insist(self._set_limits)
        specs = [
            {"name": "serve", "data": number, "group_key": str(number % self.keys)} for number in numbers
        ]
        return [job.id for job in tenants.add_bulk(specs)]

    def check(self, jobs):
        yield from ran_at_most(self.queue_concurrency, jobs)
        for line in grouped(jobs, lambda job: job.number % self.keys):
            yield from ran_at_most(self.key_concurrency, line)
        yield from kept_to_rate(self.rate, [job for job in jobs if job.number % self.keys == self.paced_key])

    def _set_limits(self):
        if not tenants.get_limits().concurrency:
            tenants.set_group_limits(concurrency=self.key_concurrency)
            tenants.set_group_limits(str(self.paced_key), self.key_concurrency, self.rate)
            tenants.set_concurrency(self.queue_concurrency)
