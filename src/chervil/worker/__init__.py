"""The worker: a supervisor that holds leases and runs no user code, and children that run nothing else.

`launch` starts it. A job goes from a `feed` through the `supervisor` to the `crew`, down a `channel`
to a `child`, whose `runner` turns it into an outcome, and back the same way.
"""
