"""Our faults in execution, retries, hooks, signals and the request."""

FAULTS = {}
