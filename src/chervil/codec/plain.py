"""The proof that a value is plain: that msgspec writes it just as Celery's encoder would.

Types must be exact, since a subclass can mean anything. A false "no" costs only time.
"""

from __future__ import annotations

import gc
from collections.abc import Collection
from itertools import chain
from math import isfinite
from operator import length_hint
from typing import Any

from chervil.codec.tags import TYPE

_KEYS = frozenset({str, int})
_NUMBERS = frozenset({int, float, bool, type(None)})
SCALARS = _KEYS | _NUMBERS
_PLAIN = SCALARS | {list, tuple, dict}

# From this many items, it is quicker to check a container in bulk.
_WIDE = 24
# Measuring each number would slow every call. So the proof takes a small container, and each of a modest
# run of integers, for far larger than they nearly ever are: an integer can have 4,300 digits.
_NARROW_BYTES, _INTEGER_BYTES, _MOST_UNMEASURED = 2**13, 2**8, 2**12
_ITEM_BYTES = 8

NOT_PLAIN = -1.0


class Bulky(Exception):
    """The proof has used up its budget, so the value may be too large to write out, or endless."""


def prove_plain(items: Collection[Any], room: int, budget: float) -> float:
    """What is left of `budget` if the items are plain and at most `room` levels deep, or else `NOT_PLAIN`.

    The budget is in bytes of JSON, roughly. It bounds the proof's work, and the encoder's after it.
    """
    if len(items) >= _WIDE:
        return _prove_in_bulk(items, room, budget)
    budget -= _NARROW_BYTES
    for item in items:
        kind = type(item)
        if kind is int:
            continue
        if kind is str:
            budget -= len(item)
        elif kind is dict:
            if not room or (item and (budget := _prove_dict(item, room, budget)) < 0):
                return NOT_PLAIN
        elif kind is tuple or kind is list:
            if not room or (budget := prove_plain(item, room - 1, budget)) < 0:
                return NOT_PLAIN
        elif kind not in SCALARS or (kind is float and not isfinite(item)):
            return NOT_PLAIN
    if budget < 0:
        raise Bulky
    return budget


def _prove_dict(mapping: dict[Any, Any], room: int, budget: float) -> float:
    for key in mapping:
        if type(key) is str:
            budget -= len(key)
        elif type(key) is int:
            budget -= _INTEGER_BYTES
        else:
            return NOT_PLAIN
    return NOT_PLAIN if TYPE in mapping else prove_plain(mapping.values(), room - 1, budget)


def _prove_in_bulk(level: Collection[Any], room: int, budget: float) -> float:
    """The same proof, a whole level of the value at a time, with no call in Python for each container."""
    while True:
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return NOT_PLAIN
        if float in kinds and not isfinite(sum([item for item in level if type(item) is float])):
            return NOT_PLAIN
        budget -= _ITEM_BYTES * len(level) + (_size_of_integers(level, kinds) if int in kinds else 0)
        if not kinds <= _NUMBERS:
            lengths = sum(map(length_hint, level))  # characters, and the items of the next level
            budget -= lengths
            if not kinds <= SCALARS and lengths > budget / _ITEM_BYTES:
                raise Bulky  # before the next level is listed
        if budget < 0:
            raise Bulky
        if kinds <= SCALARS:
            return budget
        if not room:
            return NOT_PLAIN
        if dict in kinds:
            dicts = [item for item in level if type(item) is dict]
            if (budget := _prove_keys(dicts, budget)) == NOT_PLAIN:
                return NOT_PLAIN
        # The collector's view of a list, tuple or dict is its contents, and of a scalar nothing.
        level = gc.get_referents(*level)
        room -= 1


def _size_of_integers(level: Collection[Any], kinds: set[type]) -> int:
    if len(level) <= _MOST_UNMEASURED:
        return _INTEGER_BYTES * len(level)
    integers = level if len(kinds) == 1 else [item for item in level if type(item) is int]
    return sum(map(int.bit_length, integers)) // 3


def _prove_keys(dicts: list[dict[Any, Any]], budget: float) -> float:
    distinct = set().union(*dicts)
    # Rows mostly share their keys. But 1, 1.0 and True are one key to a set, so only text is judged by it.
    only_text = set(map(type, distinct)) <= {str}
    if TYPE in distinct or not (only_text or _KEYS.issuperset(map(type, chain(*dicts)))):
        return NOT_PLAIN
    if (budget := budget - max(map(length_hint, distinct), default=0) * sum(map(len, dicts))) < 0:
        raise Bulky
    return budget
