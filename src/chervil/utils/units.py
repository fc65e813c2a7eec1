"""Reads durations, times, rates and names as users give them, and writes them for people to read."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from enum import StrEnum
from typing import TypeVar
from uuid import UUID

from chervil.exceptions import InvalidOption
from chervil.utils.redaction import quoted

Duration = float | timedelta
Choice = TypeVar("Choice", bound=StrEnum)

FOREVER = 100 * 365 * 86_400.0  # finite, so that records kept this long still sort by their ending
MAX_NAME_BYTES = 800  # PostgreSQL indexes at most 2,700 bytes, and an entry may hold three names

_RATE = re.compile(
    r"(?P<number>[1-9]\d{0,2}(?:[,_]\d{3})+(?:\.\d+)?|\d*\.?\d+(?:e[-+]?\d+)?)"
    r"(?:\s*(?:jobs?|tasks?)?\s*(?:/|per |an? |every )\s*(?P<periods>[1-9]\d{0,5})?\s*(?P<unit>[a-z]+))?"
)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_PERIODS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3_600: "h hr hrs hour hours",
    86_400: "d day days",
}
_SECONDS_IN = {word: length for length, words in _PERIODS.items() for word in words.split()}

# `datetime.max` is often given for "never". Any zone can show these again, which is not so a day further out.
_EARLIEST, _LATEST = datetime(1, 1, 3, tzinfo=UTC).timestamp(), datetime(9999, 12, 30, tzinfo=UTC).timestamp()

clock_offset = 0.0  # only a test's sandbox moves this


def now() -> float:
    """The time by which jobs fall due and expire."""
    return time.time() + clock_offset


def seconds(option: str, value: object) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    raise InvalidOption(f"{option} takes seconds or a timedelta, not {quoted(value)}.")


def delay(option: str, value: object) -> float:
    """A delay that has passed already, as a `Retry-After` date may have, counts as none."""
    return min(max(seconds(option, value), 0.0), FOREVER)


def time_limit(option: str, value: object) -> float | None:
    """As in Celery, None and 0 both mean no limit."""
    limit = 0.0 if value is None else seconds(option, value)
    if limit < 0:
        raise InvalidOption(f"{option} cannot be negative, and is {quoted(value)}.")
    return min(limit, FOREVER) or None  # the system's timers overflow not far past it


def timestamp(option: str, value: object, naive_zone: tzinfo = UTC) -> float:
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        moment = None
    if not isinstance(moment, datetime):
        raise InvalidOption(f"{option} takes a datetime or an ISO 8601 string, not {quoted(value)}.")
    return min(max(moment.replace(tzinfo=moment.tzinfo or naive_zone).timestamp(), _EARLIEST), _LATEST)


def moment(unix_seconds: float | None) -> datetime | None:
    return None if unix_seconds is None else datetime.fromtimestamp(unix_seconds, UTC)


def per_second(option: str, value: object) -> float | None:
    """As in Celery, None and 0 both mean no limit."""
    if value is None:
        return None
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return float(value) or None
    if written := _written_rate(value):
        return written[0] / written[1] or None
    raise InvalidOption(
        f"{option} takes a number a second, or a string such as '60/m' or '1,000 per hour', "
        f"not {quoted(value)}."
    )


def period_of(rate: object) -> int:
    """The seconds in the period that a rate is written for."""
    return written[1] if (written := _written_rate(rate)) else 1


def _written_rate(rate: object) -> tuple[float, int] | None:
    """Returns the number, and the seconds in its period."""
    match = _RATE.fullmatch(rate.strip().lower()) if isinstance(rate, str) else None
    if not match or (unit := match["unit"] or "s") not in _SECONDS_IN:
        return None
    number = float(re.sub("[,_]", "", match["number"]))
    return (number, int(match["periods"] or 1) * _SECONDS_IN[unit]) if number < math.inf else None


def rate_text(rate: float) -> str:
    """Writes a rate a second in the shortest period for which it is a whole number, as in "10/m"."""
    numbers = {unit: float(f"{rate * _SECONDS_IN[unit]:.12g}") for unit in "smhd"}
    fitting = [unit for unit, number in numbers.items() if number >= 1]
    unit = min(fitting, key=lambda unit: not numbers[unit].is_integer(), default="d")
    return f"{numbers[unit]:,.12g}/{unit}"


def whole_number(option: str, value: object, lowest: int, highest: int = 2**31 - 1) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and lowest <= value <= highest:
        return int(value)
    raise InvalidOption(f"{option} takes a whole number from {lowest:,} to {highest:,}, not {quoted(value)}.")


def member(option: str, value: object, choices: type[Choice]) -> Choice:
    if value not in list(choices):
        raise InvalidOption(f"{option} takes one of {', '.join(choices)}, not {quoted(value)}.")
    return choices(str(value))


def name(option: str, value: object) -> str:
    """An id, key, tag or queue name, in a form that every store keeps unchanged."""
    text = str(value) if type(value) not in (str, bool) and isinstance(value, UUID | int) else value
    if isinstance(text, str) and not _UNSTORABLE.search(text) and 0 < len(text.encode()) <= MAX_NAME_BYTES:
        return str.__str__(text)  # a plain str, also for a member of an enum
    raise InvalidOption(
        f"{option} takes text of 1 to {MAX_NAME_BYTES:,} bytes with no NUL, not {quoted(value)}."
    )


_UNITS = ((86_400, "d"), (3_600, "h"), (60, "min"), (1, "s"), (0.001, "ms"))
_MAGNITUDES = ((1e6, "M"), (1e3, "k"), (1, ""))


def duration(seconds: float) -> str:
    size, unit = next((each for each in _UNITS if seconds >= each[0]), _UNITS[-1])
    return f"{_rounded(seconds / size)} {unit}"


def relative(unix_seconds: float) -> str:
    ago = time.time() - unix_seconds
    if abs(ago) < 1:
        return "now"
    return f"{duration(round(ago))} ago" if ago > 0 else f"in {duration(round(-ago))}"


def compact(number: float) -> str:
    size, suffix = next((each for each in _MAGNITUDES if number >= each[0]), _MAGNITUDES[-1])
    return f"{_rounded(number / size)}{suffix}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def call_text(name: object, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
    return f"{name}({', '.join([*map(repr, args), *(f'{key}={value!r}' for key, value in kwargs.items())])})"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"
