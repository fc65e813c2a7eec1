"""Named jobs with data, on the same records and under the same rules as tasks.

A `queue` adds jobs. They come back as `held` jobs, through `pulling`, or to the `handlers`
of `chervil worker` or of an in-process `worker`, whose `pump` claims and settles for its `slots`.
"""

from chervil.app.job import AsyncJob, Job
from chervil.client.streams import Event
from chervil.queues.held import AsyncHeldJob, HeldJob
from chervil.queues.queue import AsyncQueue, JobPage, Queue
from chervil.queues.worker import AsyncWorker, Worker

__all__ = [
    "AsyncHeldJob",
    "AsyncJob",
    "AsyncQueue",
    "AsyncWorker",
    "Event",
    "HeldJob",
    "Job",
    "JobPage",
    "Queue",
    "Worker",
]
