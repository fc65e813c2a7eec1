"""One connection to the server that holds an app's keys."""

from __future__ import annotations

import select
import socket
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import hiredis
import redis

from chervil.store.redis.address import Address, Endpoint, Login
from chervil.store.silence import wait_for_socket

Command = Any  # a tuple of strings, bytes and numbers

FAILURES = (OSError, redis.RedisError, hiredis.HiredisError)
TIMEOUTS = (TimeoutError, redis.TimeoutError)

_READ_SIZE = 262_144
_LONG_PIECE = 262_144  # from here on, one more write costs less than a copy
_LONG_REQUEST = 32_768  # from here on, a slow link can take longer than the timeout to carry it


class Link:
    """redis-py connects and logs in. After that hiredis talks on its socket, in half the time."""

    def __init__(self, address: Address, endpoint: Endpoint, login: Login, database: int, timeout: float):
        host, port = endpoint
        settings: dict[str, Any] = {
            "db": database,
            "username": login.username,
            "password": login.password,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "protocol": 2,
        }
        kind: Any
        if address.topology == "unix":
            kind = redis.UnixDomainSocketConnection
            settings |= {"path": host}
        else:
            kind = redis.Connection if address.tls is None else redis.SSLConnection
            settings |= {"host": host, "port": port, "socket_keepalive": True, **(address.tls or {})}
        self._connection = kind(**settings)
        self._connection.connect()
        self.socket: socket.socket = self._connection._sock
        self._reader = hiredis.Reader()
        self._inbox = bytearray(_READ_SIZE)
        self._timeout = timeout
        self._long_request = 0  # its size, if the last one was long

    def set_timeout(self, seconds: float) -> None:
        if seconds != self._timeout:
            self._timeout = seconds
            self.socket.settimeout(seconds)

    def send(self, command: Command) -> None:
        self._send_packed(hiredis.pack_command(command))

    def _send_packed(self, packed: bytes) -> None:
        if len(packed) < _LONG_REQUEST:
            self._long_request = 0
            self.socket.sendall(packed)
        else:
            self._send_pieces([packed])

    def _send_pieces(self, pieces: list[bytes]) -> None:
        """Unlike `sendall`, whose timeout is for the whole, this goes on while the server takes bytes."""
        size = sum(map(len, pieces))
        self._long_request = size if size >= _LONG_REQUEST else 0
        for _, neighbours in groupby(pieces, lambda piece: len(piece) >= _LONG_PIECE):
            rest = memoryview(b"".join(neighbours))
            while rest:
                self._wait(select.POLLOUT)
                rest = rest[self.socket.send(rest) :]

    def _wait(self, events: int) -> None:
        size = self._long_request
        if size and not wait_for_socket(self.socket.fileno(), events, self._timeout, lambda: size):
            raise TimeoutError("timed out")

    def receive(self) -> Any:
        """The next reply. An error is returned, not raised, so that the replies after it are still read."""
        while (reply := self._reader.gets()) is False:
            if self._long_request:
                self._wait(select.POLLIN)
            size = self.socket.recv_into(self._inbox)
            if not size:
                raise ConnectionResetError("the server closed the connection")
            self._reader.feed(self._inbox, 0, size)  # type: ignore[arg-type]  # it takes any buffer
        return reply

    def ask(self, command: Command) -> Any:
        self.send(command)
        reply = self.receive()
        if isinstance(reply, hiredis.ReplyError):
            raise reply
        return reply

    def ask_all(self, commands: Sequence[Command]) -> Any:
        """Sends several commands in one round trip. Returns the last reply, or raises the first error."""
        return self.ask_packed(list(map(hiredis.pack_command, commands)), len(commands))

    def ask_each(self, commands: Sequence[Command]) -> list[Any]:
        """As `ask_all`, but returns every reply, errors too."""
        self._send_packed(b"".join(map(hiredis.pack_command, commands)))
        return [self.receive() for _ in commands]

    def ask_packed(self, pieces: list[bytes], count: int) -> Any:
        """As `ask_all`, for `count` commands that are in Redis's protocol already."""
        self._send_pieces(pieces)
        replies = [self.receive() for _ in range(count)]
        for reply in replies:
            if isinstance(reply, hiredis.ReplyError):
                raise reply
        return replies[-1]

    def close(self) -> None:
        self._connection.disconnect()
