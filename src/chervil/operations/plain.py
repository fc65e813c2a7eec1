"""Any value as JSON data that is safe to show: bounded in size, and with its secrets hidden."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from itertools import chain, pairwise
from typing import Any, TypeVar
from uuid import UUID

from msgspec import json

from chervil.common.redaction import HIDDEN, LOOK_AHEAD, is_secret, redact

Item = TypeVar("Item")

CUT = "…"
MAX_CHARACTERS = 64_000

_MAX_DEPTH = 32
_ITEM_COST = 8


def plain(value: object, room: int = MAX_CHARACTERS) -> Any:
    """What does not fit in about `room` characters is replaced by an ellipsis."""
    return _Flattener(room).flatten(value, 0)


def plain_text(text: str, room: int = MAX_CHARACTERS) -> str:
    shown = redact(text[: room + LOOK_AHEAD])
    if len(shown) > room or len(text) > room + LOOK_AHEAD:
        shown = shown[:room] + CUT
    return shown.encode("utf-8", "backslashreplace").decode()  # a lone surrogate cannot be sent


def as_json(shown: object) -> str:
    """On one line, as lists show it and as a search reads it."""
    return json.format(json.encode(shown), indent=0).decode()


def _is_secret_name(name: str | bytes) -> bool:
    text = name.decode("latin-1") if isinstance(name, bytes) else name
    return text.replace("-", "_").isidentifier() and is_secret(text)


def _is_secret_flag(item: object) -> bool:
    """As in a command's arguments, where the next item is its value."""
    return isinstance(item, str) and item.startswith("--") and _is_secret_name(item)


class _Flattener:
    def __init__(self, room: int) -> None:
        self._room = room

    def flatten(self, value: object, depth: int) -> Any:
        self._room -= _ITEM_COST
        match value:
            case None | bool():
                return value
            case int() if value.bit_length() < 64:
                return value
            case int():
                return self._text(str(value) if value.bit_length() < 4_096 else hex(value))
            case float() if math.isfinite(value):
                return value
            case str():
                return self._text(value)
            case date() | time():
                return value.isoformat()
            case Decimal() | UUID():
                return self._text(str(value))
            case bytes():
                return self._text(repr(value[: MAX_CHARACTERS + LOOK_AHEAD]))
            case _ if depth > _MAX_DEPTH:
                return CUT
            case Mapping():
                shown = {
                    self._text(str(key)): HIDDEN if is_secret(str(key)) else self.flatten(each, depth + 1)
                    for key, each in self._fitting(value.items())
                }
                return shown if len(shown) == len(value) else shown | {CUT: CUT}
            case [str() | bytes() as name, _] if _is_secret_name(name):
                return [self.flatten(name, depth), HIDDEN]  # as in a list of headers
            case list() | tuple() | set() | frozenset():
                items = [
                    HIDDEN if _is_secret_flag(before) else self.flatten(each, depth + 1)
                    for before, each in pairwise(chain([None], self._fitting(value)))
                ]
                return items if len(items) == len(value) else [*items, CUT]
        return self._text(repr(value))

    def _text(self, text: str) -> str:
        shown = plain_text(text, max(self._room, 5 * _ITEM_COST))
        self._room -= len(shown)
        return shown

    def _fitting(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if self._room <= 0:
                return
            yield item
