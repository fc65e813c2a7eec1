import contextlib
import itertools
import os
import random
from datetime import date
from pathlib import Path

import msgspec
import pytest

from chervil.codec import Cipher, Codec, Signer, find_serializer
from chervil.exceptions import (
    ContentDisallowed,
    DecodeError,
    ImproperlyConfigured,
    PayloadTooLarge,
    SignatureInvalid,
    UnknownEncoding,
)
from tests.codec.values import COMPRESSIONS, KEY, OTHER_KEY, SERIALIZERS

CONTEXT = ("tasks.add", "job-1", b"options")
VALUE = [[1, "secret " * 40], {"blob": b"\xff"}]
SIGNED, ENCRYPTED = {"signing_keys": {"s1": KEY}}, {"encryption_keys": {"e1": OTHER_KEY}}
protected = pytest.mark.parametrize(
    "keys", [SIGNED, ENCRYPTED, SIGNED | ENCRYPTED], ids=["sign", "encrypt", "both"]
)


def envelope(*fields):
    return b"\0" + msgspec.msgpack.encode(fields)


def mutate(blob, chance):
    blob = bytearray(blob)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(blob) + 1)
        blob[at : at + chance.choice([0, 1, 1, 1, 9])] = chance.randbytes(chance.choice([0, 1, 1, 4]))
    return bytes(blob)


def test_the_default_blob_is_bare_json():
    assert Codec().seal(((1, 2), {}), CONTEXT) == b"[[1,2],{}]"
    assert Codec().open(b"[[1,2],{}]", ()) == [[1, 2], {}]


@pytest.mark.parametrize("keys", [{}, SIGNED, ENCRYPTED, SIGNED | ENCRYPTED])
def test_every_combination_round_trips(keys):
    codec = Codec(accept=SERIALIZERS, **keys)
    for serializer, compression in itertools.product(SERIALIZERS, [None, *COMPRESSIONS]):
        blob = codec.seal(VALUE, CONTEXT, serializer, compression)
        assert codec.open(blob, CONTEXT) == VALUE
        assert (b"secret " * 5 in blob) == (compression is None and "encryption_keys" not in keys)


def test_blobs_of_the_first_release_still_open():
    """Add lines to this file when the format grows. Never change one."""
    lines = Path(__file__).with_name("stored_blobs.txt").read_text().splitlines()
    assert len(lines) >= 14
    for line in lines:
        kind, blob = line.split()
        codec = Codec(accept=SERIALIZERS, verify="signed" in kind, **SIGNED, **ENCRYPTED)
        assert codec.open(bytes.fromhex(blob), CONTEXT) == VALUE


def test_pickle_is_refused_unread(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    blob = Codec().seal(Marker(), (), "pickle")
    for accept in ("json", "permissive"):
        with pytest.raises(ContentDisallowed, match="pickle"):
            Codec(accept=accept).open(blob)
    assert not (tmp_path / "made").exists()
    Codec(accept=["json", "application/x-python-serialize"]).open(blob)
    assert (tmp_path / "made").exists()


def test_bare_json_must_be_accepted_too():
    with pytest.raises(ContentDisallowed, match="json"):
        Codec(accept=["msgpack"]).open(b"1")


def test_unknown_names_are_retryable():
    codec = Codec()
    for attempt in (
        lambda: codec.seal(1, (), "novel"),
        lambda: codec.seal(1, (), compression="novel"),
        lambda: codec.open(envelope("x/novel", b"1")),
        lambda: codec.open(envelope(None, b"1", "x/novel")),
        lambda: codec.open(envelope(None, b"1", None, "novel")),
    ):
        with pytest.raises(UnknownEncoding, match="novel"):
            attempt()


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("keys", [{}, SIGNED | ENCRYPTED])
def test_the_limit_is_on_the_serialized_value(keys, compression):
    codec, roomy = Codec(max_bytes=100, **keys), Codec(**keys)
    assert codec.open(codec.seal("x" * 98, compression=compression)) == "x" * 98
    for text in ("x" * 99, "x" * 100_000):
        with pytest.raises(PayloadTooLarge, match="100 bytes"):
            codec.seal(text, compression=compression)
        with pytest.raises(PayloadTooLarge, match="100 bytes"):
            codec.open(roomy.seal(text, compression=compression))


@protected
def test_a_blob_opens_only_in_its_own_context(keys):
    codec = Codec(**keys)
    blob = codec.seal(VALUE, ("ab", "c"))
    for context in [("a", "bc"), ("abc",), ("ab", "c", ""), ("ab", "d"), ()]:
        with pytest.raises(SignatureInvalid):
            codec.open(blob, context)


@protected
def test_no_changed_bit_goes_unnoticed(keys):
    codec = Codec(accept="permissive", **keys)
    blob = codec.seal(VALUE, CONTEXT, "msgpack", "gzip")
    for at, bit in itertools.product(range(len(blob)), range(8)):
        with pytest.raises(DecodeError):
            codec.open(blob[:at] + bytes([blob[at] ^ 1 << bit]) + blob[at + 1 :], CONTEXT)


@protected
def test_the_content_type_cannot_be_swapped(keys):
    codec = Codec(accept="permissive", **keys)
    _, *rest = msgspec.msgpack.decode(codec.seal(1)[1:])
    with pytest.raises(SignatureInvalid):
        codec.open(envelope("application/x-msgpack", *rest))


def test_signing_is_rolled_out_by_signing_first_and_verifying_later():
    before, during, after = Codec(), Codec(verify=False, **SIGNED), Codec(**SIGNED)
    assert during.open(before.seal(1)) == before.open(during.seal(1)) == after.open(during.seal(1)) == 1
    for unsigned in (before.seal(1), before.seal([0] * 99, compression="gzip")):
        with pytest.raises(SignatureInvalid, match="not signed"):
            after.open(unsigned)


def test_what_was_stored_before_encryption_still_opens():
    assert Codec(**ENCRYPTED).open(Codec().seal(date.min)) == date.min


@pytest.mark.parametrize("setting", ["signing_keys", "encryption_keys"])
def test_keys_rotate(setting):
    old, new = Codec(**{setting: {"old": KEY}}), Codec(**{setting: {"new": OTHER_KEY, "old": KEY}})
    assert new.open(old.seal(1)) == 1
    with pytest.raises(UnknownEncoding, match="'new'"):
        old.open(new.seal(1))
    with pytest.raises(SignatureInvalid, match="different key"):
        Codec(**{setting: {"old": OTHER_KEY}}).open(old.seal(1))


def test_signing_and_encryption_work_alone():
    signer, cipher = Signer(KEY), Cipher(KEY.decode())
    key_id, signature = signer.sign(b"data")
    signer.verify(key_id, signature, b"data")
    with pytest.raises(SignatureInvalid):
        signer.verify(key_id, signature, b"date")
    assert cipher.decrypt(*cipher.encrypt(b"")) == b""
    assert cipher.encrypt(b"data") != cipher.encrypt(b"data")
    with pytest.raises(SignatureInvalid):
        cipher.decrypt("default", b"short")


@pytest.mark.parametrize("ring", [Signer, Cipher])
@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"a": KEY, "b": "hunter2"}, "'b' is 7 bytes"),
        ({}, "empty"),
        ({1: KEY}, "key id"),
        ({"a": None}, "NoneType"),
    ],
)
def test_bad_keys_are_refused_and_not_shown(ring, keys, complaint):
    with pytest.raises(ImproperlyConfigured, match=complaint) as caught:
        ring(keys)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("serializer", SERIALIZERS[:-1])
def test_fuzzed_blobs_raise_only_our_errors(serializer):
    chance = random.Random(serializer)
    readers = [Codec(accept="permissive", max_bytes=2**16, **keys) for keys in ({}, ENCRYPTED, SIGNED)]
    blobs = [
        (codec, codec.seal(VALUE, CONTEXT, serializer, compression))
        for codec in readers
        for compression in (None, *COMPRESSIONS)
    ]
    found = find_serializer(serializer)
    body = found.dumps([[1, -2.5, None, "é"], {"blob": b"\xff", "more": [True]}])
    attempts = [(codec, mutate(blob, chance)) for codec, blob in chance.choices(blobs, k=2000)]
    attempts += [(readers[0], envelope(found.content_type, mutate(body, chance))) for _ in range(2000)]
    opened = 0
    for codec, blob in attempts:
        with contextlib.suppress(DecodeError, PayloadTooLarge):
            codec.open(blob, CONTEXT)
            opened += 1
    assert 0 < opened < len(attempts)
