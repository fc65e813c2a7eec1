"""What the `signal` of a revoke means."""

from __future__ import annotations

from signal import SIGKILL, SIGTERM, Signals

from chervil.exceptions import InvalidOption


def gentle_signal(signal: object) -> Signals | None:
    """The signal that a task gets a chance to handle, or None if it is simply to be stopped."""
    try:
        if isinstance(signal, str):
            signal = Signals[f"SIG{signal.upper().removeprefix('SIG')}"]
        found = Signals(signal or SIGTERM)  # type: ignore[arg-type]
    except (KeyError, ValueError):
        raise InvalidOption(
            f"signal takes a name such as 'SIGINT', or its number, not {signal!r:.80}."
        ) from None
    return None if found in (SIGTERM, SIGKILL) else found
