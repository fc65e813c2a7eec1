"""Tools for testing code that sends or defines tasks. They need no server, and no pytest."""

from chervil.contrib.testing.inline import in_memory, start_worker
from chervil.contrib.testing.sandbox import Sandbox

__all__ = ["Sandbox", "in_memory", "start_worker"]
