"""Celery's task and result messages: built, parsed and checked, with no broker."""

from chervil.broker.protocol import (
    Message,
    Policy,
    ResultFormat,
    ResultMessage,
    TaskFormat,
    TaskMessage,
    read_headers,
)

__all__ = ["Message", "Policy", "ResultFormat", "ResultMessage", "TaskFormat", "TaskMessage", "read_headers"]
