"""How large and how deep a payload may be, and how much of one a message may quote."""

from __future__ import annotations

from collections.abc import Callable

from chervil.exceptions import EncodeError, PayloadTooLarge

MAX_BYTES = 10 * 2**20
MAX_DEPTH = 128


def too_large(max_bytes: int, size: int | None = None) -> PayloadTooLarge:
    """The error for a payload of `size` bytes, or for one whose decompression was broken off."""
    subject = "The decompressed payload" if size is None else f"The payload of {size:,} bytes"
    return PayloadTooLarge(
        f"{subject} is past the limit of {max_bytes:,} bytes. "
        "Keep the data elsewhere and pass a reference to it, or raise the limit."
    )


def too_deep(value: object, max_depth: int = MAX_DEPTH) -> EncodeError:
    return EncodeError(
        f"Cannot encode a {type(value).__qualname__} that contains itself or is nested "
        f"more than {max_depth} levels deep. Flatten the value."
    )


def check_nesting(value: object, room: int = MAX_DEPTH) -> None:
    """Refuse cycles and deep nesting before they reach a library that recurses in C."""
    if isinstance(value, dict | list | tuple):
        if not room:
            raise too_deep(value)
        for item in value.values() if isinstance(value, dict) else value:
            check_nesting(item, room - 1)


def brief(value: object, render: Callable[[object], str] = str, length: int = 200) -> str:
    """The start of a foreign error or value, for a message of ours. Its own code may fail to show it."""
    try:
        return render(value)[:length]
    except Exception:
        return f"<unprintable {type(value).__qualname__}>"
