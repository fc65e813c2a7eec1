"""JSON that keeps the values and types that Celery's does, at msgspec's speed where that is safe.

msgspec writes NaN as null, and dates, bytes, sets and dataclasses as things that read back
differently. So it gets only values proven plain; the rest are tagged and go to the standard library.
"""

from __future__ import annotations

import json
import math
import sys
from itertools import accumulate
from typing import Any

import msgspec

from chervil.codec import tags
from chervil.codec.limits import MAX_DEPTH, brief, check_shape, too_deep, too_large
from chervil.codec.plain import SCALARS, Bulky, prove_plain
from chervil.exceptions import ChervilError, DecodeError, EncodeError

_encode_plain = msgspec.json.Encoder().encode
_decode_plain = msgspec.json.Decoder().decode
_encode_tagged = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_decode_tagged = json.JSONDecoder(object_hook=tags.restore).decode

_UNDERSCORE = ord("_")
_TAG_KEY = b'"__type__"'
_TAG_BYTES = len('{"__type__":"","__value__":}')
_BYTES_A_HOP = 2048
# A value that seems larger than these is measured before it is written out, since one that holds the same
# part many times over can take little memory, and its text all that there is.
_UNMEASURED_PLAIN_BYTES, _UNMEASURED_TAGGED_BYTES = 32.0 * 2**20, 2**18
# Parsers recurse in C, and are stopped in time by a recursion limit up to this, which is the default.
_SAFE_RECURSION = 1000
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes: one level in, one level out.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def dumps(value: object, escape: bool = True, max_bytes: float = math.inf) -> bytes:
    """Encode a value. Without `escape`, as for Celery, a dict that looks like a tag is written as one.

    It refuses a value that is far past `max_bytes` without writing it. The caller checks the exact size.
    """
    try:
        # A call is a tuple, and looking into it here saves one round of the proof.
        items, room = (value, MAX_DEPTH - 1) if type(value) is tuple else ((value,), MAX_DEPTH)
        try:
            is_plain = type(value) is int or prove_plain(items, room, _UNMEASURED_PLAIN_BYTES) >= 0
        except Bulky:
            check_shape(value, max_bytes)
            is_plain = prove_plain(items, room, math.inf) >= 0
        if is_plain:
            try:
                return _encode_plain(value)
            except UnicodeEncodeError:
                pass
        tagged = _Tagger(value, escape, max_bytes).copy(value, MAX_DEPTH)
        # Only a lone surrogate has no UTF-8, and Python's escape for one is JSON's too.
        return _encode_tagged(tagged).encode("utf-8", "backslashreplace")
    except ChervilError:
        raise
    except Exception as error:
        raise EncodeError(
            f"Cannot encode a value of type {type(value).__qualname__} as JSON: {brief(error)}"
        ) from error


def loads(data: bytes) -> Any:
    """Decode UTF-8 JSON, with its tags."""
    if len(data) > _SAFE_RECURSION and sys.getrecursionlimit() > _SAFE_RECURSION:
        check_depth(data, _SAFE_RECURSION)
    if _UNDERSCORE not in data or not _may_hold_tags(data):
        try:
            return _decode_plain(data)
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass  # NaN, an infinity or a lone surrogate, unless the text is broken.
    try:
        return _decode_tagged(data.decode())
    except ChervilError:
        raise
    except Exception as error:
        raise DecodeError(f"The payload is not readable JSON: {brief(error)}") from error


def check_depth(data: bytes, max_depth: int) -> None:
    """Refuse JSON text that is nested more than `max_depth` levels deep, without parsing it."""
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    if max(accumulate(memoryview(outside_strings).cast("b")), default=0) > max_depth:
        raise DecodeError(f"The payload is nested more than {max_depth} levels deep.")


def _may_hold_tags(data: bytes) -> bool:
    # Finding one byte is many times quicker than finding a word, so long strings are crossed by
    # going from quote to quote. Where quotes are dense, the hops soon run out.
    start = 0
    for _ in range(len(data) // _BYTES_A_HOP):
        start = data.find(b'"', start)
        if start < 0 or data.startswith(_TAG_KEY, start):
            return start >= 0
        start += 1
    return data.find(_TAG_KEY, start) >= 0


class _Tagger:
    """Copies a value into what the standard encoder knows, and stops once the copy is sure to be too long."""

    __slots__ = ("_escape", "_look_at", "_max_bytes", "_root", "_size")

    def __init__(self, root: object, escape: bool, max_bytes: float) -> None:
        self._root = root
        self._escape = escape
        self._max_bytes = max_bytes
        self._size = 0  # no more than that of the text so far
        self._look_at: float = _UNMEASURED_TAGGED_BYTES

    def copy(self, value: Any, room: int) -> Any:
        kind = type(value)
        if kind is not dict and kind is not list and (value is None or issubclass(kind, (str, int, float))):
            self._size += len(value) if issubclass(kind, str) else 0
            return value
        if not room:
            raise too_deep(value)
        copied: Any
        if kind is not dict and issubclass(kind, (list, tuple)):
            self._size += 2 * len(value)
            copied = []
            for item in value:
                if type(item) is str:
                    self._size += len(item)
                copied.append(item if type(item) in SCALARS else self.copy(item, room - 1))
        elif issubclass(kind, dict):
            copied = {}
            for key, item in value.items():
                self._size += (
                    (len(key) if type(key) is str else 0) + (len(item) if type(item) is str else 0) + 4
                )
                copied[key] = item if type(item) in SCALARS else self.copy(item, room - 1)
            if self._escape and tags.TYPE in copied and tags.looks_like_tag(copied):
                copied = {tags.TYPE: tags.ESCAPE, tags.VALUE: list(copied.items())}
        else:
            marker, simpler = tags.reduce(value)
            copied = self.copy(simpler, room - 1)
            if marker is not None:
                self._size += _TAG_BYTES
                copied = {tags.TYPE: marker, tags.VALUE: copied}
        if self._size > self._look_at:
            self._look()
        return copied

    def _look(self) -> None:
        if self._size > self._max_bytes:
            raise too_large(self._max_bytes, self._size, is_exact=False)
        check_shape(self._root, self._max_bytes)
        self._look_at = self._max_bytes
