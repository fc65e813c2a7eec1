"""Receipts (see store/receipts.py) as rows of the shared map, which expire as its other entries do."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from msgspec import msgpack

from chervil.store.calls import TakenId
from chervil.store.receipts import Sender
from chervil.store.sql.postgres.session import PostgresSession
from chervil.store.sql.session import Result

SPACE = "chervil.receipts"
NONE_REFUSED = f"'\\x{msgpack.encode({}).hex()}'::bytea"

# An answer is plain data, apart from its taken ids.
_encode = msgpack.Encoder(enc_hook=lambda it: msgpack.Ext(0, msgpack.encode((it.queue, str(it))))).encode
_decode = msgpack.Decoder(ext_hook=lambda _, data: TakenId.by(*msgpack.decode(data))).decode

_READ = f"SELECT value FROM {{entries}} WHERE space = '{SPACE}' AND key = :sender AND stamp = :stamp"


def upsert(sender: str, stamp: str, keep: str, answer: str, condition: str = "") -> str:
    """SQL that writes a receipt, from the SQL of its parts.

    If another try of the same call has committed, the stamp becomes NULL. Its column refuses that, and so
    this try is rolled back. An update leaves the expiry alone, and therefore touches no index.
    """
    return f"""
        INSERT INTO {{entries}} AS receipt (space, key, stamp, visit_at, value)
        SELECT '{SPACE}', {sender}, {stamp}, :now + {keep}, {answer} {condition}
        ON CONFLICT (space, key) DO UPDATE
        SET stamp = nullif(excluded.stamp, receipt.stamp), value = excluded.value"""


_WRITE = upsert(":sender", ":stamp", ":keep", ":answer")


def has_committed(session: PostgresSession, sender: Sender) -> bool:
    """Whether an earlier try of the sender's call has."""
    return _stored_answer(session, sender) is not None


def _stored_answer(session: PostgresSession, sender: Sender) -> bytes | None:
    rows = sender.tries > 1 and session.read(_READ, sender=sender.name.decode(), stamp=sender.stamp)
    return rows[0][0] if rows else None


def once(
    sender: Sender, keep: float, call: Callable[[PostgresSession], Result]
) -> Callable[[PostgresSession], Result]:
    """Makes `call` leave a receipt in its transaction, and give the same answer if it is tried again."""

    def attempt(session: PostgresSession) -> Result:
        if (stored := _stored_answer(session, sender)) is not None:
            return cast("Result", _decode(stored))
        answer, name = call(session), sender.name.decode()
        session.write(_WRITE, sender=name, stamp=sender.stamp, keep=keep, answer=_encode(answer))
        return answer

    return attempt
