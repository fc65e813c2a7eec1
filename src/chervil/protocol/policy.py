"""What a reader lets in."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from chervil.codec import AllowList, Serializer, json
from chervil.codec.limits import MAX_BYTES, MAX_DEPTH, check_shape, too_large
from chervil.codec.serializers import JSON
from chervil.exceptions import DecodeError, EncodeError


class Policy:
    """`accept` takes serializers' names, content types, or "strict", "safe" or "permissive"."""

    def __init__(
        self,
        accept: str | Iterable[str] = "strict",
        max_bytes: int = MAX_BYTES,
        max_depth: int = MAX_DEPTH,
        max_name_length: int = 1_000,
        max_retries: int | None = None,
    ) -> None:
        self.accept = AllowList(accept)
        self.max_bytes = max_bytes
        self.max_depth = max_depth
        self.max_name_length = max_name_length
        self.max_retries = max_retries

    def dump(self, serializer: Serializer, value: object) -> bytes:
        return self.check_size(serializer.dumps(value, self.max_bytes))

    def check_size(self, data: bytes) -> bytes:
        if len(data) > self.max_bytes:
            raise too_large(self.max_bytes, len(data))
        return data

    def load(self, serializer: Serializer, data: bytes) -> Any:
        self.check_size(data)
        if serializer is JSON:
            if len(data) > self.max_depth and data.count(b"[") + data.count(b"{") > self.max_depth:
                json.check_depth(data, self.max_depth)
            return json.loads(data)
        value = serializer.loads(data)
        try:
            check_shape(value, max_depth=self.max_depth)
        except EncodeError:
            raise DecodeError(f"The payload is nested more than {self.max_depth} levels deep.") from None
        return value

    def objection(self, name: str, task_id: str, retries: int) -> str | None:
        """Why a task with these headers may be neither sent nor taken."""
        if not 0 < len(name) <= self.max_name_length or not name.isprintable():
            return f"The task's name must be 1 to {self.max_name_length:,} printable characters."
        if not 0 < len(task_id) <= self.max_name_length or not task_id.isprintable():
            return f"The task's id must be 1 to {self.max_name_length:,} printable characters."
        if retries < 0:
            return f"The count of retries cannot be negative, and is {retries}."
        if self.max_retries is not None and retries > self.max_retries:
            return f"The task has been retried {retries} times, past the limit of {self.max_retries}."
        return None
