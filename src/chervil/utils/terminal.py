"""Makes anyone's text safe to print."""

from __future__ import annotations

import re

# Control characters, those that reverse the direction of text, and lone surrogates.
_ACTIVE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_LINES, _IN_ONE_LINE = re.compile(f"[{_ACTIVE}]"), re.compile(rf"[\t\n{_ACTIVE}]")


def inert(text: str, keep_lines: bool = False) -> str:
    """Spells out each character that a terminal would obey, as in `\\x1b`."""
    return (_IN_LINES if keep_lines else _IN_ONE_LINE).sub(lambda found: ascii(found[0])[1:-1], text)
