"""Jobs under unique keys, group keys and a task's limits."""

import itertools

from chaos.app import IS_OLD, app
from chaos.kinds.base import CLOCK_ERROR, Expected, Kind, grouped, kept_to_rate, ran_at_most, ran_in_order
from chaos.kinds.setbacks import falter
from chaos.kinds.simple import double


@app.task(concurrency_limit=None if IS_OLD else 2)
def narrow(number):
    return double.run(number, 0.005)


@app.task(rate_limit=None if IS_OLD else 50)
def paced(number):
    return double.run(number)


class UniqueKey(Kind):
    """Sends one key again and again, while its holders come and go."""

    size = 10

    def send(self, numbers):
        key = f"unique-{numbers.start}"
        results = [double.apply_async((number, 0.005), unique_key=key, priority=5) for number in numbers]
        return [None if result.is_duplicate else result.id for result in results]

    def check(self, jobs):
        for calls in grouped(jobs, lambda job: job.sent.first):
            if not calls[0].is_accepted:
                yield f"A free key turned away {calls[0]}"
            for holder, successor in itertools.pairwise(job for job in calls if job.is_accepted):
                taken_at = successor.created_at + CLOCK_ERROR
                if any(run.finished > taken_at for run in holder.leased_runs()):
                    yield f"{successor} took its key from {holder}"


class GroupKey(Kind):
    """Each key has ten jobs, of which one retries, and must keep its place."""

    size = 60
    per_key = 10

    def send(self, numbers):
        ids = []
        for start in numbers[:: self.per_key]:
            calls = [(number, self._failures(number)) for number in range(start, start + self.per_key)]
            ids += falter.delay_many(calls, group_key=f"group-{start}").ids
        return ids

    def expected(self, job):
        return Expected("completed", 2 * job.number, self._failures(job.number))

    def check(self, jobs):
        for line in grouped(jobs, lambda job: (job.sent.first, job.index // self.per_key)):
            yield from ran_in_order(line)

    def _failures(self, number):
        return int(number % self.per_key == 0)


class TaskConcurrency(Kind):
    task = narrow
    size = 20

    def check(self, jobs):
        return ran_at_most(narrow.concurrency_limit, _under_task_limits(jobs))


class TaskRate(Kind):
    task = paced
    size = 20

    def check(self, jobs):
        return kept_to_rate(paced.rate_limit, _under_task_limits(jobs))


def _under_task_limits(jobs):
    """An old worker wipes the limits at its start, and obeys none itself until another has restored them."""
    return [job for job in jobs if not any(run.is_unlimited for run in job.runs)]
