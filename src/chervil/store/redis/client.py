"""Calls into Redis: a small pool of connections, and retries."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from chervil.exceptions import StoreUnavailable
from chervil.store.calls import tries
from chervil.store.protocol import StoreOptions
from chervil.store.redis.address import Address
from chervil.store.redis.dialer import Dialer
from chervil.store.redis.link import FAILURES, TIMEOUTS, Link
from chervil.store.redis.refusals import refusal_for

Reply = TypeVar("Reply")


class Client:
    def __init__(self, address: Address, options: StoreOptions) -> None:
        self.address = address
        self._options = options
        self._dialer = Dialer(address)
        self._empty_pool()
        _clients.add(self)

    def ask(self, *command: str | bytes | int) -> Any:
        return self.attempt(lambda link, _: link.ask(command))

    def attempt(self, exchange: Callable[..., Reply], *args: Any) -> Reply:
        """Runs `exchange(link, is_resend, *args)`, again on new connections if need be, until the timeout."""
        started, timeout = time.monotonic(), self._options.timeout
        permits = self._permits
        try:
            permits.get(True, timeout)
        except Empty:
            raise StoreUnavailable(
                f"All {self._options.pool_size} connections to {self.address.location} stayed busy for "
                f"{timeout:g} s. Check the server, or raise the pool size."
            ) from None
        try:
            # A try gets half of the time, which leaves some for a new connection if this one is silent.
            return self._try(timeout / 2, exchange, False, args)
        except FAILURES as error:
            return self._retry(error, started, lambda left: self._try(left, exchange, True, args))
        finally:
            permits.put(None)

    def dial(self, prepare: Callable[[Link], Reply]) -> Reply:
        """Hands `prepare` a connection of its own, outside the pool."""

        def connect(timeout: float) -> Reply:
            link = self._dialer.dial(timeout)
            try:
                return prepare(link)
            except BaseException:
                link.close()
                raise

        started = time.monotonic()
        try:
            return connect(self._options.timeout / 2)
        except FAILURES as error:
            return self._retry(error, started, connect)

    def close(self) -> None:
        while link := self._take_idle():
            link.close()

    def _empty_pool(self) -> None:
        self._idle: list[Link] = []
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(self._options.pool_size):
            self._permits.put(None)

    def _take_idle(self) -> Link | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _try(
        self, timeout: float, exchange: Callable[..., Reply], is_resend: bool, args: Sequence[Any]
    ) -> Reply:
        link = self._take_idle() or self._dialer.dial(timeout)
        try:
            link.set_timeout(timeout)
            reply = exchange(link, is_resend, *args)
        except BaseException as error:
            link.close()  # a reply may still be on its way
            # Whatever befell one connection has likely befallen the idle ones. A failure to connect says
            # nothing about them, and at `maxclients` they could not be replaced.
            if isinstance(error, FAILURES) and not refusal_for(error, self.address):
                self.close()
            raise
        self._idle.append(link)
        return reply

    def _retry(self, error: Exception, started: float, again: Callable[[float], Reply]) -> Reply:
        waits = tries(self._options, started)
        while not (refusal := refusal_for(error, self.address)):
            left = next(waits, None)
            if left is None:
                raise StoreUnavailable(
                    f"Redis at {self.address.location} could not be used for {self._options.timeout:g} s "
                    f"({str(error).rstrip('.')}). Check that it is running, and that the URL is right."
                ) from error
            try:
                return again(min(left, self._options.timeout / 2))
            except FAILURES as next_error:
                # A short try divides its time among its steps, so it can time out well before the deadline.
                # That says less about the cause than the error before it.
                if left >= self._options.timeout / 2 or not isinstance(next_error, TIMEOUTS):
                    error = next_error
        raise refusal from error


def _empty_pools() -> None:
    for client in _clients:
        client._empty_pool()


_clients: weakref.WeakSet[Client] = weakref.WeakSet()
os.register_at_fork(after_in_child=_empty_pools)
