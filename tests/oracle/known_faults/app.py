"""Our faults in sending, routing, settings, results and the members of an app."""

FAULTS = {}
