"""Where a worker's log goes, and how it looks."""

from __future__ import annotations

import logging

from chervil.settings import Settings
from chervil.utils.log import TASK_LOGGER, TaskFormatter


def set_up_logging(conf: Settings, level: str) -> None:
    root, tasks = logging.getLogger(), logging.getLogger(TASK_LOGGER)
    if root.handlers and not conf.worker_hijack_root_logger:
        return
    root.handlers = [_handler(conf.worker_log_format)]
    root.setLevel(level.upper())
    tasks.handlers = [_handler(conf.worker_task_log_format)]
    tasks.propagate = False


def _handler(line_format: str) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(TaskFormatter(line_format))
    return handler
