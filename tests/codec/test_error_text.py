"""An exception that comes back from a worker says what it said there."""

import pickle

import pydantic
import pytest

from chervil.codec import json
from chervil.codec.errors import describe_error, rebuild_error


class Hidden(Exception):
    def __init__(self, *, response):
        self._response = response

    def __str__(self):
        return f"status {self._response}"


class Defaulted(Hidden):
    _response = None


class Plain(Exception):
    def __str__(self):
        return f"code {self.args[0]}"


def sent(error):
    return rebuild_error(json.loads(json.dumps(describe_error(error))))


@pytest.mark.parametrize("kind", [Hidden, Defaulted])
def test_text_that_needs_an_attribute_which_was_not_stored(kind):
    back = sent(kind(response=503))
    for each in (back, sent(back), pickle.loads(pickle.dumps(back))):
        assert isinstance(each, kind)
        assert (type(each).__name__, str(each)) == (kind.__name__, "status 503")


def test_a_class_that_can_say_it_itself_is_kept():
    assert (type(back := sent(Plain(7))), str(back)) == (Plain, "code 7")


def test_pydantics_validation_error():
    with pytest.raises(pydantic.ValidationError) as caught:
        pydantic.TypeAdapter(int).validate_python("many")
    back = sent(caught.value)
    assert (type(back).__name__, str(back)) == ("ValidationError", str(caught.value))


def test_long_text_is_cut():
    assert 1_000 < len(str(sent(Hidden(response="x" * 10**6)))) < 5_000
