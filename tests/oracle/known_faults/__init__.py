"""Differences from Celery that are our faults. Each is a strict xfail, so a fix must delete its entry.

A table maps a cause to its programs, and each program to the modes in which it differs.
"""

from tests.oracle.known_faults import app, canvas, tasks

FAULTS = {
    (program, mode): cause
    for table in (app, canvas, tasks)
    for cause, programs in table.FAULTS.items()
    for program, modes in programs.items()
    for mode in modes.split()
}
