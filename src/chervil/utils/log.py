"""Loggers whose lines name the task that is running."""

from __future__ import annotations

import logging

from chervil.request import current_request

TASK_LOGGER = "chervil.task"

get_logger = logging.getLogger


def get_task_logger(name: str) -> logging.Logger:
    """A logger that a worker formats with `worker_task_log_format`."""
    logger = logging.getLogger(name)
    parent = logging.getLogger(TASK_LOGGER)
    if logger not in (parent, parent.parent, logging.root):
        logger.parent = parent
    return logger


class TaskFormatter(logging.Formatter):
    """Adds `task_name` and `task_id` to what a format can use."""

    def format(self, record: logging.LogRecord) -> str:
        request = current_request.get()
        vars(record).setdefault("task_name", request.task if request else "???")
        vars(record).setdefault("task_id", request.id if request else "???")
        return super().format(record)
