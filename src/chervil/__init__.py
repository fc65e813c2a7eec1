"""A fast, crash-safe task queue with Celery's API."""

from chervil.app import Celery, Chervil
from chervil.current import current_app, current_task, shared_task
from chervil.job import Job
from chervil.task import Task

__version__ = "0.1.0"

__all__ = ["Celery", "Chervil", "Job", "Task", "current_app", "current_task", "shared_task"]
