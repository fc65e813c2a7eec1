"""Formats tracebacks as Python prints them, with each distinct stack formatted only once.

A task mostly fails in a few places. The cache nearly halves the CPU time of a job that fails and is retried
(about 80 µs against 150, with SQLite), which is what the `retries` benchmark measures.
"""

from __future__ import annotations

from contextlib import suppress
from traceback import StackSummary, TracebackException, format_tb
from types import TracebackType
from typing import Any

from chervil.codec.limits import MAX_BYTES, check_shape
from chervil.exceptions import PayloadTooLarge
from chervil.utils.redaction import ShortRepr

_MOST_STACKS = 256


class _Formatted(StackSummary):
    """Holds the text of its frames in their place."""

    def format(self, **_: Any) -> list[Any]:
        return self


_stacks: dict[tuple[object, ...], _Formatted] = {}


def format_error(error: BaseException, start: TracebackType | None) -> str:
    """With the error's own stack shown from `start` on."""
    _shorten_arguments(error)
    whole = TracebackException(type(error), error, start, limit=0, compact=True)
    parts = [(whole, error, start)]
    for part, exception, frames in parts:
        part.stack = _stack_from(frames)
        shown = [part.__cause__, part.__context__, *(part.exceptions or ())]
        members = exception.exceptions if isinstance(exception, BaseExceptionGroup) else ()
        for linked, other in zip(shown, [exception.__cause__, exception.__context__, *members], strict=False):
            if linked is not None and other is not None:
                parts.append((linked, other, other.__traceback__))
    return "".join(whole.format())


def _shorten_arguments(error: BaseException) -> None:
    """A value that repeats its parts can take little memory, and its text all that there is."""
    errors, seen = [error], {id(error)}
    for each in errors:
        with suppress(Exception):  # a circular value, or whatever a subclass has made of `args`
            try:
                check_shape(each.args, MAX_BYTES)
            except PayloadTooLarge:
                each.args = tuple(arg if type(arg) is str else ShortRepr().repr(arg) for arg in each.args)
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for linked in (each.__cause__, each.__context__, *members):
            if linked is not None and id(linked) not in seen:
                seen.add(id(linked))
                errors.append(linked)


def _stack_from(start: TracebackType | None) -> _Formatted:
    places: list[object] = []
    entry = start
    while entry is not None:
        code = entry.tb_frame.f_code
        places += code.co_filename, code, entry.tb_lineno, entry.tb_lasti  # code in two files can be equal
        entry = entry.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        text: Any = "".join(format_tb(start))
        stack = _stacks[key] = _Formatted([text] if text else [])
    return stack
