"""An operator's questions, answered from a store with none of the app's code.

The dashboard, the HTTP API and the command line all ask here. Every answer is plain data with its
secrets hidden, costs a bounded amount however large the store is, and has times in Unix seconds.
"""

from chervil.operations.actions import Action, Progress, apply, apply_to_matching
from chervil.operations.dead import DeadLetters, ErrorGroup, dead_letters
from chervil.operations.describing import JobDetail, JobSummary, describe_job
from chervil.operations.fleet import QueueSummary, queue_summaries, schedules, workers
from chervil.operations.opening import open_app
from chervil.operations.searching import Filter, Found, matching, search

__all__ = [
    "Action",
    "DeadLetters",
    "ErrorGroup",
    "Filter",
    "Found",
    "JobDetail",
    "JobSummary",
    "Progress",
    "QueueSummary",
    "apply",
    "apply_to_matching",
    "dead_letters",
    "describe_job",
    "matching",
    "open_app",
    "queue_summaries",
    "schedules",
    "search",
    "workers",
]
