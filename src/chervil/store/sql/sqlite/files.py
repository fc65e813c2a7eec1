"""The files of a store: the database and its log, the disk reserve, and the listeners' FIFOs.

SQLite finds its log by the database's name, and does not check that the two belong together. A log that
outlives its database would be played into the next one, so it is removed first.

SQLite has no notifications between processes, so each listener has a FIFO in a shared folder.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import sqlite3
import stat
import struct
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from chervil.exceptions import StoreError, StoreUnavailable
from chervil.store.records import Notification
from chervil.store.replies import reply_channel
from chervil.store.sql.session import pack_notification, unpack_notifications

_BYTE_LOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length and pid
_HAS_BYTE_LOCKS = hasattr(fcntl, "F_OFD_GETLK")
_OFFSETS = 2**62

_LEAST, _MOST = 2**18, 2**24
_STEP = 2**18  # the reserve is given up in steps, so that other writers cannot take all of it at once
_CHECK_SECONDS = 0.05

# A backlog of this size may have filled the FIFO, and senders drop what does not fit.
_CROWDED = 8 * select.PIPE_BUF
_READ_SIZE = 2**16  # all that a FIFO usually holds. A larger buffer would be mapped anew for each read.


def busy(message: str = "database is locked") -> sqlite3.OperationalError:
    """The error with which SQLite asks for another try."""
    error = sqlite3.OperationalError(message)
    error.sqlite_errorcode = sqlite3.SQLITE_BUSY
    return error


class ForeignLog(sqlite3.OperationalError):
    """The log belongs to a file that was replaced, and that another connection still has open."""

    sqlite_errorcode = sqlite3.SQLITE_BUSY


def inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


def create(path: str) -> None:
    """Makes a missing file, for its owner alone. SQLite gives the log the same mode."""
    if not os.path.exists(path):
        with suppress(OSError), _folder_locked(path):  # SQLite reports what is wrong with the folder
            if not os.path.exists(path):
                _remove_log(path)
                # Closing a descriptor drops this process's locks on the file, so it gets its name last.
                draft = f"{path}-new"
                os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
                try:
                    os.link(draft, path)  # unlike a rename, it never replaces a file
                finally:
                    os.unlink(draft)


def obstacle_to_writing(path: str) -> str | None:
    """Says why this user could neither make nor change a database there."""
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        return f"the folder {folder} does not exist"
    for each in (folder, path):
        if os.path.exists(each) and not os.access(each, os.W_OK):
            return f"this user cannot write to {each}"
    return None


def share_like(path: str, database: os.stat_result) -> None:
    """Gives a file or folder of ours to those who may use the database, as far as this user can."""
    mode = stat.S_IMODE(database.st_mode) & 0o666
    with suppress(OSError):
        own = os.lstat(path)
        if stat.S_ISLNK(own.st_mode):
            return
        if stat.S_ISDIR(own.st_mode):
            mode |= (mode & 0o444) >> 2
        with suppress(PermissionError):  # its group is then not the database's, and gets nothing
            owner = database.st_uid if os.geteuid() == 0 else -1
            os.chown(path, owner, database.st_gid, follow_symlinks=False)
        if os.lstat(path).st_gid != database.st_gid:
            mode = mode & ~0o070 | (mode & 0o007) << 3
        os.chmod(path, stat.S_IMODE(own.st_mode) | mode)


def share_companions(path: str, prefix: str) -> None:
    """Follows an owner who has opened the database to a group since its other files were made."""
    with suppress(OSError):
        database = os.stat(path)
        for suffix in ("wal", "shm", "reserve", "hints", f"hints/{prefix}-work", f"hints/{prefix}-jobs"):
            share_like(f"{path}-{suffix}", database)


def sign_log(log: int, inode: int) -> None:
    """Says whose log this is for as long as `log` is open, by locking the byte at the database's inode."""
    if _HAS_BYTE_LOCKS:
        with suppress(OSError):
            lock = _BYTE_LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, inode % _OFFSETS + 1, 1, 0)
            fcntl.fcntl(log, fcntl.F_OFD_SETLK, lock)


def refuse_foreign_log(path: str, inode: int) -> None:
    if not _HAS_BYTE_LOCKS:
        return
    own = inode % _OFFSETS + 1
    with suppress(OSError), open(f"{path}-wal", "rb") as log:
        for start, length in (0, own), (own + 1, 0):
            asked = _BYTE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
            kind, _, _, held, _ = _BYTE_LOCK.unpack(fcntl.fcntl(log, fcntl.F_OFD_GETLK, asked))
            if kind != fcntl.F_UNLCK and held == 1:
                raise ForeignLog


@contextmanager
def retiring_log(path: str, log: int) -> Iterator[bool]:
    """Removes the log that is open as `log`. Yields False if another process has done so already."""
    with _folder_locked(path):
        is_ours = inode_of(f"{path}-wal") in (None, os.fstat(log).st_ino)
        yield is_ours
        if is_ours:
            _remove_log(path)


def _remove_log(path: str) -> None:
    for suffix in ("-shm", "-wal"):
        with suppress(FileNotFoundError):
            os.unlink(path + suffix)


@contextmanager
def _folder_locked(path: str) -> Iterator[None]:
    try:
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
    except OSError:  # it is gone, or may not be listed
        yield
        return
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy() from None
        yield
    finally:
        os.close(folder)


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
                share_like(self._path, os.stat(self._database))
                _allocate(file, os.fstat(file).st_size, size)
            finally:
                os.close(file)


def fits_whole_reserve(path: str) -> bool:
    """Whether this file's disk is large enough for the reserve to reach its full size."""
    try:
        disk = os.statvfs(path)
    except OSError:
        return False
    return disk.f_blocks * disk.f_frsize // 4 >= _MOST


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


def notify(folder: str, queues: Collection[str], jobs: Collection[str], notices: bool, reply: int) -> None:
    """Tells the listeners in `folder`. It never blocks or fails, since notifications may be lost.

    With a `reply` channel, it skips those that have another.
    """
    try:
        names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    except OSError:
        return
    if not names:
        return
    # Writes up to PIPE_BUF are atomic, so those of several senders do not mix.
    messages = list(pack_notification(queues, jobs, notices, select.PIPE_BUF))
    for name in names:
        if name.endswith(f"@{reply}.fifo" if reply and "@" in name else ".fifo"):
            with suppress(OSError):
                _write_fifo(f"{folder}/{name}", messages)


def _write_fifo(path: str, messages: list[bytes]) -> None:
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
    def __init__(self, topics: Sequence[str], database: os.stat_result | None) -> None:
        """One FIFO, linked into each topic's folder. Whoever may write to the `database` file may send."""
        self._owner, folder = os.getpid(), topics[0]
        name = f"{self._owner}-{os.urandom(6).hex()}@{reply_channel()}"
        draft = f"{folder}/{name}"
        self._paths = [f"{each}/{name}.fifo" for each in topics]
        try:
            folders = os.path.dirname(folder), *topics
            for each in folders:
                os.makedirs(each, 0o700, exist_ok=True)
            os.mkfifo(draft, 0o600)
            if database:
                for each in (*folders, draft):
                    share_like(each, database)
            self._reader = os.open(draft, os.O_RDONLY | os.O_NONBLOCK)
            # With no writer at all, a FIFO reads as ended and is always readable.
            self._writer = os.open(draft, os.O_WRONLY | os.O_NONBLOCK)
            # Only now may senders see it: they remove a FIFO that has no reader.
            for path in self._paths[1:]:
                os.link(draft, path)
            os.rename(draft, self._paths[0])
        except OSError as error:
            raise StoreError(
                f"Cannot listen for jobs in {folder}: {error.strerror}. "
                "Keep the database in a local folder that this user can write to."
            ) from error

    def fileno(self) -> int:
        return self._reader

    def read(self) -> Notification:
        data = b""
        with suppress(BlockingIOError):
            data = os.read(self._reader, _READ_SIZE)
        if not data and not all(map(os.path.exists, self._paths)):
            raise StoreUnavailable(
                f"{self._paths[0]} was removed, so no notifications can arrive. Listen again."
            )
        found = unpack_notifications(data.splitlines())
        found.anything |= len(data) >= _CROWDED
        return found

    def close(self) -> None:
        if self._reader < 0:
            return
        for path in self._paths if os.getpid() == self._owner else ():
            with suppress(FileNotFoundError):
                os.unlink(path)
        os.close(self._reader)
        os.close(self._writer)
        self._reader = -1
