"""A worker as others see and steer it: the commands that it obeys, and the events that it sends."""

from chervil.worker.control.context import WorkerContext
from chervil.worker.control.dispatcher import open_control

__all__ = ["WorkerContext", "open_control"]
