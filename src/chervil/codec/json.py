"""JSON that keeps the values and types that Celery's does, at msgspec's speed where that is safe.

msgspec writes NaN as null, and dates, bytes, sets and dataclasses as things that read back
differently. So it gets only values proven plain; the rest are tagged and go to the standard library.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import msgspec

from chervil.codec import tags
from chervil.codec.limits import MAX_DEPTH, too_deep
from chervil.exceptions import ChervilError, DecodeError, EncodeError

_encode_plain = msgspec.json.Encoder().encode
_decode_plain = msgspec.json.Decoder().decode
_encode_tagged = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_decode_tagged = json.JSONDecoder(object_hook=tags.restore).decode

_UNDERSCORE = ord("_")
# Parsers recurse in C. This many levels fit any thread's stack, and a recursion limit that is
# no higher stops them in time.
_SAFE_RECURSION = 1000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def dumps(value: object, escape: bool = True) -> bytes:
    """Encode a value. Without `escape`, as for Celery, a dict that looks like a tag is written as one."""
    try:
        kind = type(value)
        if (
            kind is int
            or kind is str
            or _all_plain(value if kind is tuple else (value,), MAX_DEPTH - (kind is tuple))
        ):  # type: ignore[arg-type]
            try:
                return _encode_plain(value)
            except UnicodeEncodeError:
                pass
        # Only a lone surrogate has no UTF-8, and Python's escape for one is JSON's too.
        return _encode_tagged(_tagged(value, MAX_DEPTH, escape)).encode("utf-8", "backslashreplace")
    except ChervilError:
        raise
    except Exception as error:
        raise EncodeError(
            f"Cannot encode a value of type {type(value).__qualname__} as JSON: {error}"
        ) from error


def loads(data: bytes) -> Any:
    """Decode UTF-8 JSON, with its tags."""
    if len(data) > _SAFE_RECURSION and sys.getrecursionlimit() > _SAFE_RECURSION:
        check_depth(data, _SAFE_RECURSION)
    # Looking for one byte is many times quicker than looking for a word, and often settles it.
    if _UNDERSCORE not in data or data.find(b'"__type__"') < 0:
        try:
            return _decode_plain(data)
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass  # NaN, an infinity or a lone surrogate, unless the text is broken.
    try:
        return _decode_tagged(data.decode())
    except ChervilError:
        raise
    except Exception as error:
        raise DecodeError(f"The payload is not readable JSON: {error!s:.200}") from error


def check_depth(data: bytes, max_depth: int) -> None:
    """Refuse JSON text that is nested more than `max_depth` levels deep, without parsing it."""
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.split(b'"')[::2])
    if any(depth > max_depth for depth in accumulate(1 if byte in b"[{" else -1 for byte in brackets)):
        raise DecodeError(f"The payload is nested more than {max_depth} levels deep.")


def _all_plain(items: Iterable[Any], room: int) -> bool:
    """Whether msgspec writes these just as Celery would. Types must be exact: a subclass can be anything."""
    for item in items:
        kind = type(item)
        if kind is str or kind is int:
            continue
        if kind is dict:
            if not room:
                return False
            if item:
                for key in item:
                    if type(key) is not str:
                        return False
                if "__type__" in item or not _all_plain(item.values(), room - 1):
                    return False
        elif kind is tuple or kind is list:
            if not room or not _all_plain(item, room - 1):
                return False
        elif kind is float:
            if item - item:  # Zero, but for NaN and the infinities.
                return False
        elif kind is not bool and item is not None:
            return False
    return True


def _tagged(value: Any, room: int, escape: bool) -> Any:
    """A copy of the value that holds only what the standard encoder knows."""
    if value is None or issubclass(type(value), (str, int, float)):
        return value
    if not room:
        raise too_deep(value)
    if issubclass(type(value), (list, tuple)):
        return [_tagged(item, room - 1, escape) for item in value]
    if issubclass(type(value), dict):
        copy = {key: _tagged(item, room - 1, escape) for key, item in value.items()}
        if escape and tags.looks_like_tag(copy):
            return {tags.TYPE: tags.ESCAPE, tags.VALUE: list(copy.items())}
        return copy
    marker, simpler = tags.reduce(value)
    simpler = _tagged(simpler, room - 1, escape)
    return simpler if marker is None else {tags.TYPE: marker, tags.VALUE: simpler}
