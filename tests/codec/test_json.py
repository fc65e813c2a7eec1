import dataclasses
import enum
import subprocess
import sys
import types
from collections import OrderedDict, namedtuple
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chervil.codec import register_type
from chervil.codec.json import NOT_NATIVE, check_depth, check_native, dumps, loads
from chervil.codec.limits import MAX_DEPTH
from chervil.exceptions import DecodeError, EncodeError, UnknownEncoding
from tests.codec.values import nested, scalars, seeded, trees

pytestmark = pytest.mark.usefixtures("without_kombu")

# Narrow and wide containers are proven plain by different code.
PLACES = {
    "alone": lambda value: value,
    "in arguments": lambda value: [[1], {"key": value}],
    "in a wide list": lambda value: [*range(50), value],
    "in many rows": lambda value: [{"id": n, "cells": [0.5, value if n == 40 else None]} for n in range(50)],
    "in a wide dict": lambda value: {**dict.fromkeys(map(str, range(50))), "last": value},
    "after long text": lambda value: ["some_text " * 5000, value],
}
everywhere = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


class Suit(enum.Enum):
    CLUBS = 1


class Name(str):
    pass


class Point:
    def __json__(self):
        return {"at": date(2030, 1, 2)}


@dataclasses.dataclass
class Row:
    id: int


@everywhere
def test_values_keep_their_types(place):
    for value in [
        datetime(2030, 1, 2, 3, 4, 5, 6),
        datetime(2030, 1, 2, tzinfo=UTC),
        date(2030, 1, 2),
        time(3, 4),
        Decimal("1.10"),
        UUID("01890a5d-ac96-774b-bcce-b302099a8057"),
        b"text",
        b"\xff\x00",
        float("nan"),
        float("inf"),
        float("-inf"),
        -0.0,
        1e22,
        2**64,
        -(10**100),
        "\ud800",
        {"\udc00": 1},
        {"__type__": "decimal", "__value__": "1"},
        {"__value__": {"__type__": "chervil.dict", "__value__": []}, "__type__": b"x"},
        {"__type__": "not a tag"},
    ]:
        assert repr(loads(dumps(place(value)))) == repr(place(value))


@everywhere
def test_lookalikes_become_plain(place):
    for value, expected in [
        (Colour.RED, "red"),
        (Level.HIGH, 3),
        (Name("x"), "x"),
        (namedtuple("Pair", "a b")(1, 2), [1, 2]),
        (OrderedDict(a=1), {"a": 1}),
        (Point(), {"at": date(2030, 1, 2)}),
        ({1: 0, 10**30: 0}, {"1": 0, str(10**30): 0}),
        ({1e16: 0}, {"1e+16": 0}),
        ({None: 0, True: 0, Colour.RED: 0}, {"null": 0, "true": 0, "red": 0}),
    ]:
        assert repr(loads(dumps(place(value)))) == repr(place(expected))


@everywhere
def test_other_types_are_refused_by_name(place):
    for value in [{1}, frozenset(), timedelta(1), Row(1), Suit.CLUBS, bytearray(), 1j, iter([]), object()]:
        with pytest.raises(EncodeError, match=type(value).__name__):
            dumps(place(value))
    for key in [(1,), b"k", date(2030, 1, 2), UUID(int=1)]:
        with pytest.raises(EncodeError, match=type(key).__name__):
            dumps(place({key: 1}))


@everywhere
def test_plain_values_take_the_fast_path(place):
    assert check_native([place((1, "a", 2.5, None, True, {7: []}))], MAX_DEPTH, 2**30) > 0


@seeded
@given(trees(scalars, st.sampled_from(["__type__", "__value__", "a"])))
def test_any_value_round_trips(value):
    assert repr(loads(dumps(value))) == repr(value)


def test_equal_keys_of_different_types_are_told_apart_across_rows():
    rows = [{1: 0, "a": 0}] * 40
    assert loads(dumps([*rows, {True: 0}]))[-1] == {"true": 0}
    assert check_native([*rows, {Name("a"): 0}], MAX_DEPTH, 2**30) == NOT_NATIVE


def test_without_the_escape_a_dict_is_a_tag():
    assert loads(dumps({"__type__": "decimal", "__value__": "1"}, escape=False)) == Decimal(1)


def test_a_registered_type_round_trips_and_is_unknown_until_then():
    blob = b'{"__type__":"fraction","__value__":[1,3]}'
    with pytest.raises(UnknownEncoding, match="fraction"):
        loads(blob)
    register_type(Fraction, "fraction", Fraction.as_integer_ratio, lambda pair: Fraction(*pair))
    register_type(set, None, sorted)
    assert dumps(Fraction(1, 3)) == blob
    assert loads(dumps([Fraction(1, 3), {2, 1}])) == [Fraction(1, 3), [1, 2]]


def test_a_lazy_string_is_written_as_text(monkeypatch):
    class Promise:
        def __str__(self):
            return "translated"

    monkeypatch.setitem(sys.modules, "django.utils.functional", types.SimpleNamespace(Promise=Promise))
    assert dumps([Promise()]) == b'["translated"]'


@pytest.mark.parametrize("width", [0, 30])
@pytest.mark.parametrize("core", [0, float("inf")])
def test_nesting_is_limited(core, width):
    deepest = nested(MAX_DEPTH, core, width)
    assert loads(dumps(deepest)) == deepest
    with pytest.raises(EncodeError, match=f"list .* {MAX_DEPTH} levels"):
        dumps([deepest])


@pytest.mark.parametrize("children", [1, 20, 20_000])
def test_cycles_are_refused(children):
    parent = {}
    parent["children"] = [{"parent": parent} for _ in range(children)]
    with pytest.raises(EncodeError, match="contains itself"):
        dumps(parent)


def test_a_failing_or_endless_hook_is_an_encode_error():
    for hook in (lambda self: self, lambda self: 1 / 0):
        with pytest.raises(EncodeError, match="Hooked"):
            dumps(type("Hooked", (), {"__json__": hook})())


@pytest.mark.parametrize(
    "data",
    [b"", b"{", b'"\xff"', b"1" * 5000, b"[" * 100_000, b'{"__type__":"date","__value__":1}'],
    ids=range(6),
)
def test_broken_text_is_a_decode_error(data):
    with pytest.raises(DecodeError):
        loads(data)


def test_a_raised_recursion_limit_does_not_let_deep_text_crash_the_process():
    program = (
        "import sys; from chervil.codec.json import loads; sys.setrecursionlimit(10**7); loads(b'[' * 10**6)"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "DecodeError: The payload is nested" in ended.stderr


@seeded
@given(st.text('[]{}"\\a'), st.integers(1, 9))
def test_depth_is_measured_outside_strings(text, depth):
    data = dumps([text, "", nested(depth, {text: text}), text])
    check_depth(data, depth + 2)
    with pytest.raises(DecodeError):
        check_depth(data, depth + 1)
