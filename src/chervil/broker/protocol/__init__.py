"""Celery's task and result messages: built, parsed and checked, with no broker and no Celery."""

from chervil.broker.protocol.message import Message, Policy
from chervil.broker.protocol.results import ResultFormat, ResultMessage
from chervil.broker.protocol.tasks import TaskFormat, TaskMessage, read_headers

__all__ = ["Message", "Policy", "ResultFormat", "ResultMessage", "TaskFormat", "TaskMessage", "read_headers"]
