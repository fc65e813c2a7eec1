"""Disk space that is set aside for when the disk is full, since even a delete must write to the log."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

from chervil.store.sql.sqlite import files

_LEAST, _MOST = 2**18, 2**24
_STEP = 2**18  # the reserve is given up in steps, so that other writers cannot take all of it at once
_CHECK_SECONDS = 0.05


class Reserve:
    """The file `<database>-reserve`. New jobs are taken only while it is whole, or could be."""

    def __init__(self, path: str) -> None:
        self._database, self._path = path, f"{path}-reserve"
        # With room to spare, the disk is not asked again until that time, or that many bytes have come.
        self.check_at, self.allowance = 0.0, 0

    def has_room(self, incoming: int, reusable: Callable[[], int]) -> bool:
        """Refills the reserve, and says whether `incoming` bytes fit beside it.

        `reusable` gives the free bytes within the database, which never shrinks.
        """
        missing = max(self._wanted(incoming) - _size_of(self._path), 0)
        needed = missing + 2 * incoming + _LEAST  # a write goes to the log, and then to the database
        free = self._free()
        if free < needed:
            return free + reusable() >= needed
        if missing:
            self._grow(missing)
        if free > needed + _MOST:
            self.check_at, self.allowance = time.monotonic() + _CHECK_SECONDS, _MOST // 4
        return True

    def release(self, is_for_removal: bool) -> bool:
        """Gives up some space if the disk is full. The last quarter is kept for removing jobs."""
        self.check_at = 0.0
        with suppress(OSError):
            size, floor = _size_of(self._path), 0 if is_for_removal else self._wanted(0) // 4
            if size > floor and self._free() < _MOST:
                os.truncate(self._path, max(size - _STEP, floor))
                return True
        return False

    def _wanted(self, incoming: int) -> int:
        """Enough to move the log into the database, and to write on for a while."""
        used = _size_of(f"{self._database}-wal") + _size_of(self._database) // 4 + incoming
        disk = os.statvfs(self._database)
        return min(_LEAST + used // _STEP * _STEP, _MOST, disk.f_blocks * disk.f_frsize // 4)

    def _free(self) -> int:
        disk = os.statvfs(self._database)
        if not disk.f_blocks:  # some file systems do not say
            return 2**62
        return (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize

    def _grow(self, size: int) -> None:
        with suppress(OSError):  # jobs are safe without it
            file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                files.share_like(self._path, os.stat(self._database))
                _allocate(file, os.fstat(file).st_size, size)
            finally:
                os.close(file)


def _allocate(file: int, start: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file, start, size)
    else:
        os.pwrite(file, bytes(size), start)


def _size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0
