"""Results in memcached."""

from __future__ import annotations

import os
import select
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from pymemcache import PooledClient
from pymemcache.exceptions import MemcacheError, MemcacheIllegalInputError

from chervil import states
from chervil.broker.protocol import ResultMessage
from chervil.broker.results import (
    BackendConfig,
    ChordPart,
    CountingBackend,
    EncodedResult,
    Tree,
    count_leaves,
)
from chervil.client.backend import store_options
from chervil.codec.limits import too_large
from chervil.exceptions import ImproperlyConfigured
from chervil.store.common import wait_for_socket

_ITEM_BYTES = 2**20 - 1_024  # a stock server's limit, less its own share
_LONGEST_RELATIVE = 30 * 86_400  # memcached reads more seconds than this as a date


class MemcachedBackend(CountingBackend):
    failures = (MemcacheError, OSError)

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._server = config.url.partition("://")[2].strip("/")
        if not self._server or ";" in self._server:
            # Each client library spreads keys over servers in its own way, and would miss another's.
            raise ImproperlyConfigured(
                "A cache backend names one server, as in cache+memcached://host:11211/."
            )
        self._timeout = store_options(config.conf).timeout / 2
        self._clients: dict[int, Any] = {}  # by process

    def encode(self, result: ResultMessage) -> bytes:
        if len(data := super().encode(result)) > _ITEM_BYTES:
            raise too_large(_ITEM_BYTES, len(data))
        return data

    def write(self, results: Sequence[EncodedResult]) -> None:
        results = [each for each in results if self.takes_id(each.id)]
        ids = [each.id for each in results]
        latest = dict(zip(ids, self.read(ids), strict=True))
        for each in results:
            if not self.is_success(each.id, latest[each.id]):
                latest[each.id] = each.data
        self._call(
            "set_many", {self.task_prefix + each: data for each, data in latest.items()}, self._lifetime
        )

    def _write_note(self, note: EncodedResult) -> None:
        """`write` reads before it sets, so two writers could both take themselves for the first."""
        if self.takes_id(note.id):
            method = "add" if note.state == states.SUCCESS else "set"
            self._call(method, self.task_prefix + note.id, note.data, self._lifetime)

    def read(self, ids: Sequence[str], watch: bool = False) -> list[bytes | None]:
        found = self._call("get_many", [self.task_prefix + each for each in ids if self.takes_id(each)])
        return [found.get(self.task_prefix + each) for each in ids]

    def forget(self, ids: Sequence[str]) -> None:
        self._call("delete_many", [self.task_prefix + each for each in ids if self.takes_id(each)])

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, MemcacheIllegalInputError) or "too large" in str(error)

    def close(self) -> None:
        if client := self._clients.pop(os.getpid(), None):
            client.close()

    def save_group(self, group_id: str, tree: Tree) -> None:
        self._call("set", self.group_prefix + group_id, self.format.dumps({"result": tree}), self._lifetime)

    def restore_group(self, group_id: str) -> Tree | None:
        data = self._call("get", self.group_prefix + group_id)
        return self.format.loads(data)["result"] if data else None

    def delete_group(self, group_id: str) -> None:
        self._call("delete", self.group_prefix + group_id)

    def open_chord(self, group_id: str, size: int, tree: Tree) -> None:
        self._call("add", self._counter(group_id), b"0", self._lifetime)
        self.save_group(group_id, tree)

    def count_part(self, part: ChordPart) -> bool:
        counter, tree = self._counter(part.group_id), self.restore_group(part.group_id)
        if tree is None:
            return False
        is_first_report = self._call("add", f"{counter}-{part.result.task_id}", b"", self._lifetime)
        return int(self._call("incr", counter, int(is_first_report)) or 0) >= count_leaves(tree)

    def close_chord(self, group_id: str) -> None:
        self._call("delete_many", [self._counter(group_id), self.group_prefix + group_id])

    @property
    def _lifetime(self) -> int:
        return self.expires + (int(time.time()) if self.expires > _LONGEST_RELATIVE else 0)

    def _counter(self, group_id: str) -> str:
        return f"{self.prefix}chord-unlock-{group_id}"

    def takes_id(self, task_id: str) -> bool:
        """Whether the id makes a valid key. An invalid one would fail the whole batch."""
        with suppress(MemcacheIllegalInputError):
            return bool(self._client.check_key(self.task_prefix + task_id))
        return False

    @property
    def _client(self) -> Any:
        if os.getpid() not in self._clients:
            timeouts = {"connect_timeout": self._timeout, "timeout": self._timeout}
            self._clients[os.getpid()] = PooledClient(
                self._server,
                no_delay=True,
                default_noreply=False,
                allow_unicode_keys=True,
                socket_module=SimpleNamespace(**vars(socket) | {"socket": _IdleTimeoutSocket}),
                **timeouts,
            )
        return self._clients[os.getpid()]

    def _call(self, method: str, *arguments: Any) -> Any:
        with self.translating_errors():
            return getattr(self._client, method)(*arguments)


class _IdleTimeoutSocket(socket.socket):
    """A socket that times out only when idle. The timeout of `sendall` covers the whole transfer."""

    _request_size = 0

    def sendall(self, data: Any, flags: int = 0) -> None:
        rest = memoryview(data)
        self._request_size = len(rest)
        while rest:
            self._wait_for(select.POLLOUT)
            rest = rest[self.send(rest, flags) :]

    def recv(self, size: int, flags: int = 0) -> bytes:
        self._wait_for(select.POLLIN)
        return super().recv(size, flags)

    def _wait_for(self, events: int) -> None:
        if not wait_for_socket(self.fileno(), events, self.gettimeout() or 0.0, lambda: self._request_size):
            raise TimeoutError("timed out")
