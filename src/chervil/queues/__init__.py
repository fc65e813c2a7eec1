"""Named jobs with data, on the same records and under the same rules as tasks.

A `queue` adds jobs. They come back as `held` jobs: from `pull()`, or to the `handlers` of a worker.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from chervil.app.job import AsyncJob, Job
from chervil.client.streams import Event
from chervil.queues.held import AsyncHeldJob, HeldJob
from chervil.queues.queue import AsyncQueue, JobPage, Queue

if TYPE_CHECKING:
    from chervil.worker.embedded import AsyncWorker, Worker
else:

    def __getattr__(name: str) -> object:
        """The workers are loaded on first use, so that a producer does without them."""
        if name in __all__:
            return getattr(import_module("chervil.worker.embedded"), name)
        raise AttributeError(f"module 'chervil.queues' has no attribute {name!r}")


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
