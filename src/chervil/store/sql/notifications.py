"""Hints as short lines of JSON, for channels whose messages have a size limit."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from msgspec import DecodeError, Struct, json

from chervil.store.records import Hints


class _Message(Struct, omit_defaults=True):
    queues: list[str] = []
    jobs: list[str] = []
    notices: bool = False
    anything: bool = False


_decode = json.Decoder(_Message).decode


def pack(queues: Collection[str], jobs: Collection[str], notices: bool, size: int) -> Iterator[bytes]:
    """Messages of fewer than `size` bytes each."""
    message = json.encode(_Message(list(queues), list(jobs), notices))
    if len(message) < size:
        yield message
    elif len(queues) + len(jobs) == 1:
        yield json.encode(_Message(notices=notices, anything=True))
    else:
        names = [*queues, *jobs]
        half = len(names) // 2
        for start, stop in ((0, half), (half, len(names))):
            border = min(max(len(queues), start), stop)
            yield from pack(names[start:border], names[border:stop], notices, size)


def unpack(messages: Iterable[bytes]) -> Hints:
    hints = Hints()
    for text in messages:
        message = _Message(anything=True)
        with suppress(DecodeError):
            message = _decode(text)
        hints.queues.update(message.queues)
        hints.jobs.update(dict.fromkeys(message.jobs))
        hints.notices |= message.notices
        hints.anything |= message.anything
    return hints
