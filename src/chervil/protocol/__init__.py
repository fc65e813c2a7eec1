"""Celery's task and result messages: built, parsed and checked, with no broker and no Celery."""

from chervil.protocol.message import Message
from chervil.protocol.policy import Policy
from chervil.protocol.results import ResultFormat, ResultMessage
from chervil.protocol.task_format import TaskFormat
from chervil.protocol.tasks import TaskMessage, read_headers

__all__ = ["Message", "Policy", "ResultFormat", "ResultMessage", "TaskFormat", "TaskMessage", "read_headers"]
