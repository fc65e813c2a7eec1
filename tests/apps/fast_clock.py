"""Puts the clock of the worker that includes it a minute ahead of its store's."""

from chervil.utils import units

units.clock_offset = 60.0
