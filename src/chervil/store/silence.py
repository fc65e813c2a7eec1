"""Waiting on a server's socket. A call times out when the server is silent, however long it has taken."""

from __future__ import annotations

import fcntl
import select
import sys
import termios
import time
from collections.abc import Callable

# A proxy or a tunnel acknowledges bytes before the server has them, and nothing shows them move on from
# there. They are given the time that they would take at this many bytes a second, which is 2 Mbit/s.
_SLOWEST_RELAY = 250_000
_LOOKS = 4  # at the send buffer, within one patience


def wait_for_socket(descriptor: int, events: int, patience: float, request_size: Callable[[], int]) -> bool:
    """Waits for poll `events`. False once the peer has taken and sent nothing for `patience` seconds."""
    poller = select.poll()
    poller.register(descriptor, events)
    pause = max(patience, 0.0) / _LOOKS
    if poller.poll(pause * 1000):
        return True
    moved_at, unsent = time.monotonic() - pause, _unacknowledged(descriptor)
    relay_time = request_size() / _SLOWEST_RELAY
    while True:
        left = moved_at + patience + (0.0 if unsent else relay_time) - time.monotonic()
        if poller.poll(min(max(left, 0.0), max(pause, 0.01)) * 1000):
            return True
        before, unsent = unsent, _unacknowledged(descriptor)
        if unsent < before:
            moved_at = time.monotonic()
        elif left <= 0:
            return False


def _unacknowledged(descriptor: int) -> int:
    """The bytes in the socket's send buffer, which can hold many seconds of a slow link."""
    try:
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:  # only Linux answers this for a socket
        return 0
