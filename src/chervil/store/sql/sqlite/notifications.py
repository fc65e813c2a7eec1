"""Wake-ups between processes, which SQLite lacks: each listener has a FIFO in a shared folder."""

from __future__ import annotations

import errno
import os
import select
from collections.abc import Collection
from contextlib import suppress

from chervil.exceptions import StoreError, StoreUnavailable
from chervil.store.records import Hints
from chervil.store.sql import notifications
from chervil.store.sql.sqlite import files

# A backlog of this size may have filled the FIFO, and senders drop what does not fit.
_CROWDED = 8 * select.PIPE_BUF


def send(folder: str, queues: Collection[str], jobs: Collection[str], notices: bool) -> None:
    """Tells every listener in `folder`. It never blocks or fails, since hints may be lost."""
    try:
        names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    except OSError:
        return
    if not names:
        return
    # Writes up to PIPE_BUF are atomic, so those of several senders do not mix.
    messages = list(notifications.pack(queues, jobs, notices, select.PIPE_BUF))
    for name in names:
        if name.endswith(".fifo"):
            with suppress(OSError):
                _write(f"{folder}/{name}", messages)


def _write(path: str, messages: list[bytes]) -> None:
    try:
        fifo = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno == errno.ENXIO:  # its listener has died
            os.unlink(path)
        return
    try:
        for message in messages:
            os.write(fifo, message + b"\n")
    finally:
        os.close(fifo)


class FifoListener:
    def __init__(self, folder: str, database: os.stat_result | None) -> None:
        """Whoever may write to the `database` file may send hints."""
        self._owner = os.getpid()
        draft = f"{folder}/{self._owner}-{os.urandom(6).hex()}"
        self._path = f"{draft}.fifo"
        try:
            folders = os.path.dirname(folder), folder
            for each in folders:
                os.makedirs(each, 0o700, exist_ok=True)
            os.mkfifo(draft, 0o600)
            if database:
                for each in (*folders, draft):
                    files.share_like(each, database)
            self._reader = os.open(draft, os.O_RDONLY | os.O_NONBLOCK)
            # With no writer at all, a FIFO reads as ended and is always readable.
            self._writer = os.open(draft, os.O_WRONLY | os.O_NONBLOCK)
            # Only now may senders see it: they remove a FIFO that has no reader.
            os.rename(draft, self._path)
        except OSError as error:
            raise StoreError(
                f"Cannot listen for jobs in {folder}: {error.strerror}. "
                "Keep the database in a local folder that this user can write to."
            ) from error

    def fileno(self) -> int:
        return self._reader

    def read(self) -> Hints:
        data = b""
        with suppress(BlockingIOError):
            data = os.read(self._reader, 2**20)
        if not data and not os.path.exists(self._path):
            raise StoreUnavailable(f"{self._path} was removed, so no hints can arrive. Listen again.")
        found = notifications.unpack(data.splitlines())
        found.anything |= len(data) >= _CROWDED
        return found

    def close(self) -> None:
        if self._reader < 0:
            return
        if os.getpid() == self._owner:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
        os.close(self._reader)
        os.close(self._writer)
        self._reader = -1
