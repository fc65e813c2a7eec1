"""Our faults in workflows, callbacks, errbacks, stamps and result trees."""

FAULTS = {}
