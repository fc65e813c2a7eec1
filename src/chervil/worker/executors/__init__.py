"""A child of the worker, where payloads are opened and user code runs."""
