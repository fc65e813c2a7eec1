"""Cells that are wrong today. Each is a strict xfail, so its fix has to remove it from here.

An entry is a pattern for the row, one for the mode, and the reason. `|` separates alternatives.
"""

from fnmatch import fnmatchcase

import pytest

KNOWN_FAULTS = [
    ("stream.*", "*.eager.*", "stream() on an eager result waits for a job that does not exist"),
]


def expect_known_fault(request, row, mode):
    """Marks the running test if its cell is in the table, and says whether it is."""
    for rows, modes, reason in KNOWN_FAULTS:
        if _matches(row, rows) and _matches(mode, modes):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
            return True
    return False


def _matches(name, patterns):
    return any(fnmatchcase(str(name), pattern) for pattern in patterns.split("|"))
