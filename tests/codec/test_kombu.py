"""Celery's own serialization library is the judge of what goes on its wire."""

import sys
from datetime import date
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu import compression as kombu_compression
from kombu import serialization as kombu
from kombu.utils import json as kombu_json

from chervil.codec import Codec, compress, decompress, find_serializer, serializers
from chervil.codec.json import dumps, loads
from chervil.exceptions import ContentDisallowed
from tests.codec.values import COMPRESSIONS, scalars, seeded, trees


@pytest.mark.usefixtures("without_kombu")
@seeded
@given(trees(scalars, st.text() | st.integers() | st.floats() | st.booleans() | st.none(), tuples=True))
def test_json_gives_what_kombu_gives_in_both_directions(value):
    theirs = kombu_json.dumps(value).encode()
    expected = repr(kombu_json.loads(theirs))
    assert repr(loads(theirs)) == expected
    assert repr(loads(dumps(value))) == expected
    assert repr(kombu_json.loads(dumps(value, escape=False))) == expected


@pytest.mark.parametrize("name", ["json", "msgpack", "yaml", "pickle"])
def test_serializers_agree(name):
    value = [[1, 2.5, "é", b"\xff"], {"flag": None}]
    content_type, encoding, theirs = kombu.dumps(value, name)
    ours = find_serializer(content_type)
    assert (ours.name, ours.content_encoding) == (name, encoding)
    assert ours.loads(theirs.encode() if isinstance(theirs, str) else theirs) == value
    assert kombu.loads(ours.dumps(value), content_type, encoding, accept=[content_type]) == value


def test_our_bounded_yaml_is_used_rather_than_kombus():
    assert find_serializer("application/x-yaml").decoder is serializers.load_yaml


@pytest.mark.parametrize("name", [*COMPRESSIONS, "zlib", "bzip", "xz", "zstandard"])
def test_compressions_agree(name):
    data = b"payload " * 50_000
    theirs, label = kombu_compression.compress(data, name)
    ours, our_label = compress(data, name)
    assert our_label == label
    assert decompress(theirs, label) == kombu_compression.decompress(ours, label) == data


def test_a_serializer_registered_with_kombu_is_used(request):
    kombu.register(
        "ordinal", lambda day: str(day.toordinal()), lambda text: date.fromordinal(int(text)), "x/day"
    )
    request.addfinalizer(lambda: kombu.unregister("ordinal"))
    blob = Codec().seal(date(2030, 1, 2), (), "ordinal")
    assert Codec(accept=["ordinal"]).open(blob) == date(2030, 1, 2)
    with pytest.raises(ContentDisallowed):
        Codec().open(blob)


def test_a_type_registered_with_kombu_is_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "kombu.utils.json", kombu_json)
    for table in ("_encoders", "_decoders"):
        monkeypatch.setattr(kombu_json, table, dict(getattr(kombu_json, table)))
    kombu_json.register_type(Fraction, "fraction", str, Fraction)
    assert loads(dumps(Fraction(1, 3))) == kombu_json.loads(dumps(Fraction(1, 3))) == Fraction(1, 3)
