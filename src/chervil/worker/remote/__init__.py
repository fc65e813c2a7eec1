"""A worker as others see and steer it: the commands that it obeys, and the events that it sends."""

from chervil.worker.remote.desk import open_desk
from chervil.worker.remote.parts import Parts

__all__ = ["Parts", "open_desk"]
