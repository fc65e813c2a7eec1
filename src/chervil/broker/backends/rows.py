"""For result stores with a column for each field."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from chervil.broker.backends.base import Backend
from chervil.protocol import ResultMessage

# Refusals that drivers raise as they do outages: bad values, limits and triggers, by SQLSTATE's class ...
_REFUSING_STATES = ("22", "23", "54", "P0")
# ... and MySQL's for a row or packet that is too large, text that does not fit, a trigger and a check.
_REFUSING_NUMBERS = (1118, 1153, 1301, 1366, 1644, 3819)


class Row(msgspec.Struct, gc=False):
    status: str
    result: bytes | None  # serialized on its own
    traceback: str | None
    children: list[Any] = []
    date_done: datetime | None = None


pack = msgspec.msgpack.Encoder().encode
unpack = msgspec.msgpack.Decoder(Row).decode


def is_refused_by_database(error: BaseException | None) -> bool:
    """Takes the error of any SQL driver."""
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
    number = error.args[0] if error and error.args else None
    return str(state).startswith(_REFUSING_STATES) or number in _REFUSING_NUMBERS


class RowBackend(Backend):
    def encode(self, result: ResultMessage) -> bytes:
        fields = self.format.to_fields(result)
        traceback = fields["traceback"] and fields["traceback"].replace("\0", "\\0")  # which no column takes
        # Rows expire by this date, so every state has one.
        date = result.date_done or datetime.now(UTC)
        return pack(Row(result.status, self.format.dumps(fields["result"]), traceback, result.children, date))

    def decode(self, task_id: str, data: bytes) -> ResultMessage:
        row = unpack(data)
        value = None if row.result is None else self.format.loads(row.result)
        return self.format.from_fields(msgspec.structs.asdict(row) | {"result": value}, task_id)

    def oldest_kept(self) -> datetime:
        return datetime.now(UTC) - timedelta(seconds=self.expires)
