"""The ledger, put together: each job with its runs and its ending, and the faults that could excuse them."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from chaos.app import LEASE
from chaos.ledger import Fault, Finished, Incident, Line, Seen, Sent, Started

# How long an outcome may be on its way before a fault, and how long a worker may be unaware after one.
SLACK = LEASE / 2
OUTAGE_SLACK = 0.25  # less for a fault that reaches everyone, which would otherwise excuse nearly any run
LONGEST_RUN = 1.25 * LEASE  # of the jobs that end by themselves


class Run(msgspec.Struct, gc=False):
    attempt: int
    worker: int
    pid: int
    started: float
    finished: float | None


class Job(msgspec.Struct, gc=False):
    number: int
    sent: Sent
    runs: list[Run]  # in the order of their starts
    seen: list[Seen]

    @property
    def index(self) -> int:
        return self.number - self.sent.first

    @property
    def is_accepted(self) -> bool:
        return self.sent.ids is not None and self.sent.ids[self.index] is not None

    @property
    def ending(self) -> Seen:
        return self.seen[0] if self.seen else Seen(self.number, "unread")

    @property
    def was_given_up(self) -> bool:
        """Whether it is a dead letter because processes died under it, or under a job that it needed."""
        return (self.ending.state, self.ending.value) == ("failed", "WorkerLostError")

    def attempts(self) -> list[list[Run]]:
        by_attempt = defaultdict(list)
        for run in self.runs:
            by_attempt[run.attempt].append(run)
        return list(by_attempt.values())

    def leased_runs(self) -> list[Run]:
        """The runs that are known to have held their lease to the end. Only those must obey limits."""
        if self.ending.state != "completed":
            return []
        return [
            run
            for runs in self.attempts()
            for run in runs
            if run.finished and (len(runs) == 1 or run.started == self.ending.run)
        ]

    def __str__(self) -> str:
        job_id = self.sent.ids and self.sent.ids[self.index]
        return f"{self.sent.kind} job {self.number} ({job_id}), seen as {self.seen}, with runs {self.runs}"


class History:
    def __init__(self, lines: Iterable[Line]) -> None:
        by_type = defaultdict(list)
        for line in lines:
            by_type[type(line)].append(line)
        self.faults: list[Fault] = by_type[Fault]
        self.incidents: list[Incident] = by_type[Incident]
        self.kinds: dict[str, list[Job]] = defaultdict(list)
        self.jobs: dict[int, Job] = {}
        for sent in sorted(by_type[Sent], key=lambda sent: sent.first):
            for number in range(sent.first, sent.first + sent.size):
                self.jobs[number] = Job(number, sent, [], [])
                self.kinds[sent.kind].append(self.jobs[number])
        finishes = {(line.number, line.started): line.at for line in by_type[Finished]}
        for line in sorted(by_type[Started], key=lambda line: line.at):
            if job := self.jobs.get(line.number):  # a producer that crashed is reported as such
                finished = finishes.get((line.number, line.at))
                job.runs.append(Run(line.attempt, line.worker, line.pid, line.at, finished))
        for seen in by_type[Seen]:
            self.jobs[seen.number].seen.append(seen)


def could_interrupt(fault: Fault, run: Run) -> bool:
    """Whether the fault reached the run's process while the run, or its outcome, was under way."""
    if not fault.excuses_reruns or fault.worker not in (None, run.worker) or fault.pid not in (None, run.pid):
        return False
    return overlaps(fault, run.started, run.finished or run.started + LONGEST_RUN)


def overlaps(fault: Fault, start: float, end: float) -> bool:
    slack = SLACK if fault.worker else OUTAGE_SLACK
    return start <= fault.ended + slack and fault.began - slack <= end
