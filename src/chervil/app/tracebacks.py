"""Tracebacks as Python prints them. A task mostly fails in a few places, so each stack is formatted once."""

from __future__ import annotations

from traceback import StackSummary, TracebackException, format_tb
from types import TracebackType
from typing import Any

_MOST_STACKS = 256


class _Formatted(StackSummary):
    """Holds the text of its frames in their place."""

    def format(self, **_: Any) -> list[Any]:
        return self


_stacks: dict[tuple[object, ...], _Formatted] = {}


def format_error(error: BaseException, start: TracebackType | None) -> str:
    """With the error's own stack shown from `start` on."""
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
