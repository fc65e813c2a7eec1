"""What a fault means: whether to try again, on which connection, and what to tell the user."""

from __future__ import annotations

from chervil.common.redaction import redact
from chervil.exceptions import ChervilError, InvalidOption, StoreError, StoreFull, StoreUnavailable
from chervil.store.sql.postgres.wire import Fault

UNIQUE_VIOLATION, LOCK_TIMEOUT, _DISK_FULL, _READ_ONLY = "23505", "55P03", "53100", "25006"
RECEIPT_EXISTS = "23502"  # a NULL where none may be, which is how receipts.py stops a second try
# Classes of SQLSTATE after which the same call can work, on a new connection or on this one.
_BROKEN = ("08", "25P03", _READ_ONLY, "53", "57", "58")
_CONTENDED = ("40", LOCK_TIMEOUT, UNIQUE_VIOLATION, RECEIPT_EXISTS)
# libpq gives no SQLSTATE for a refused connection.
_REFUSALS = ("authentication failed", "no password supplied", "does not exist", "pg_hba.conf")


def may_pass(fault: Fault) -> bool:
    if fault.code:
        return fault.code.startswith(_BROKEN + _CONTENDED)
    return not ("connection" in str(fault) and any(refusal in str(fault) for refusal in _REFUSALS))


def ends_connection(fault: Fault) -> bool:
    return not fault.code or fault.code.startswith(_BROKEN)


def explain(fault: Fault, location: str, timeout: float) -> ChervilError:
    reason = redact(str(fault)).rstrip(".")
    if fault.code == _DISK_FULL:
        return StoreFull(f"The disk of {location} is full: {reason}. Free some space.")
    if fault.code == LOCK_TIMEOUT:
        return StoreUnavailable(
            f"Another transaction on {location} held a lock for {timeout:g} s. "
            "Find it in pg_stat_activity, and end it."
        )
    if may_pass(fault):
        return StoreUnavailable(f"Cannot reach {location}: {reason}. Check the server and the URL.")
    if fault.code.startswith(("22", "54")):
        return InvalidOption(f"PostgreSQL cannot store a value of this call: {reason}.")
    return StoreError(f"{location} refused: {reason}. Check the URL, and the user's rights.")
