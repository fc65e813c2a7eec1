"""Receipts, by which a server recognises a call that is sent again after its reply was lost.

A job's own record cannot serve, since the job may have run and gone by then. So a call names its sender
and carries a random stamp, and the store keeps each sender's last stamp and answer, written in the same
step as the call. A sender makes one call at a time, so one receipt for each is enough.
"""

from __future__ import annotations

import os
import time
import weakref

from chervil.store.protocol import StoreOptions

# How long a receipt outlasts its call's last try, for a request that the network delivers late.
GRACE_SECONDS = 600.0
# A sender is replaced after this long, so that the store never has to put off its receipt's expiry.
SENDER_SECONDS = 60.0
# It is also replaced after this many calls: while any old transaction is open, PostgreSQL keeps each
# version of a row, and an update goes through them all.
SENDER_CALLS = 1_000


class Sender:
    __slots__ = ("calls_left", "name", "stamp", "tries", "until")

    def __init__(self) -> None:
        self.name = b"sender:" + os.urandom(8).hex().encode()
        self.stamp = 0  # of its current call
        self.tries = 0  # of its current call, that got as far as a connection
        self.calls_left = SENDER_CALLS
        self.until = time.monotonic() + SENDER_SECONDS


class Senders:
    """The idle senders of one process."""

    def __init__(self, options: StoreOptions) -> None:
        self.keep = SENDER_SECONDS + options.timeout + GRACE_SECONDS  # from a sender's first receipt
        self._idle: list[Sender] = []
        _pools.add(self)

    def take(self, stamp: int) -> Sender:
        try:
            sender = self._idle.pop()
        except IndexError:
            sender = Sender()
        if sender.until < time.monotonic():
            sender = Sender()
        sender.stamp, sender.tries = stamp, 0
        return sender

    def give_back(self, sender: Sender) -> None:
        """For a call that has its answer. After a resend the receipt must stay: a try may be on its way."""
        sender.calls_left -= 1
        if sender.calls_left and sender.tries == 1:
            self._idle.append(sender)


def _forget_inherited() -> None:
    for senders in _pools:
        senders._idle.clear()


_pools: weakref.WeakSet[Senders] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_inherited)
