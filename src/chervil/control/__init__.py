"""Asks and steers workers from outside, on a store, a broker or both: `app.control`."""

from chervil.control.api import Control
from chervil.control.inspecting import Inspect

__all__ = ["Control", "Inspect"]
