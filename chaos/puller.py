"""A program that pulls the errands which are waiting, does them and exits, as one that cron starts would."""

from contextlib import suppress

from chaos.kinds.base import insist
from chaos.kinds.queues import errands, run_errand
from chervil.exceptions import LeaseLost, StoreUnavailable

if __name__ == "__main__":
    for job in insist(lambda: errands.pull_batch(100)):
        with suppress(LeaseLost, StoreUnavailable):  # the job then runs again, and a fault must explain that
            job.ack(run_errand(job))
