"""Waiting on a condition, so that no test depends on the speed of its machine."""

import time


def wait_until(condition, timeout=20.0, message=None):
    """Calls `condition` until it returns something truthy, and returns that.

    `message` says what was awaited. It may be a function, which is called only on failure.
    """
    deadline = time.monotonic() + timeout
    pause = 0.002
    while True:
        is_last_try = time.monotonic() >= deadline
        if value := condition():
            return value
        if is_last_try:
            awaited = message() if callable(message) else message or repr(condition)
            raise AssertionError(f"Gave up after {timeout:g} s: {awaited}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.025)
