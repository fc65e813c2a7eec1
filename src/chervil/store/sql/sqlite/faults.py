"""What an error from SQLite means: whether to try again, and what to tell the user."""

from __future__ import annotations

import sqlite3

from chervil.exceptions import ChervilError, StoreError, StoreFull, StoreUnavailable
from chervil.store.calls import without_effect
from chervil.store.sql.sqlite.files import ForeignLog

OLDEST_VERSION = (3, 35, 0)  # the first with RETURNING


def require_version() -> None:
    if sqlite3.sqlite_version_info < OLDEST_VERSION:
        raise StoreError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and Chervil needs 3.35 or later. "
            "Upgrade SQLite or Python, or use a Redis or PostgreSQL store."
        )


def full(path: str) -> StoreFull:
    error = StoreFull(
        f"The disk that holds {path} is full. Free some space, or let workers drain or `chervil purge` "
        "empty the store; no job was lost."
    )
    return without_effect(error)


def may_be_full(error: sqlite3.Error) -> bool:
    """A full disk also shows as a log that cannot be made."""
    return code_of(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


def code_of(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_contention(error: sqlite3.Error) -> bool:
    return code_of(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)


def explain(error: sqlite3.Error, path: str, prefix: str, timeout: float) -> ChervilError:
    code = code_of(error)
    if isinstance(error, ForeignLog):
        return StoreUnavailable(
            f"{path} was replaced while another process had it open, and {path}-wal is still the old "
            "file's. Stop that process, and delete the -wal and -shm files."
        )
    if "no such table: json_each" in str(error):
        return StoreError("This Python's SQLite was built without JSON, which Chervil needs. Upgrade it.")
    if is_contention(error):
        locked = StoreUnavailable(
            f"Another connection kept {path} locked for {timeout:g} s. "
            "End its transaction, or pass it as connection= if it is your own."
        )
        return without_effect(locked)
    if code == sqlite3.SQLITE_FULL:
        return full(path)
    if code == sqlite3.SQLITE_IOERR:
        return StoreUnavailable(f"Cannot read or write {path}: {error}. Check the disk and its quota.")
    advice = {
        sqlite3.SQLITE_NOTADB: "It is not a SQLite database, and was left as it is. Name another file.",
        sqlite3.SQLITE_CANTOPEN: "Check that its folder exists, and that this user can write to both.",
        sqlite3.SQLITE_READONLY: "Let this user write to the file and to its folder.",
        sqlite3.SQLITE_CORRUPT: "Restore it from a backup, or try sqlite3's .recover command.",
    }.get(code, f"If other tables are named {prefix}_…, choose another ?prefix= in the URL.")
    return StoreError(f"Cannot use {path}: {error}. {advice}")
