"""What the oracle's one worker and one serializer cannot show."""

import asyncio
import json
from typing import TYPE_CHECKING

import msgspec
import pytest
from pydantic import BaseModel

from chervil import Chervil, chord, group, signature
from chervil.codec import find_serializer, register, unregister
from chervil.exceptions import WaitInsideTask
from tests.codec.values import SERIALIZERS

if TYPE_CHECKING:
    from decimal import Decimal


class Order(BaseModel):
    count: int


@pytest.fixture
def app(new_store_url):
    with Chervil("eager", store=new_store_url("memory")) as app:
        app.conf.task_always_eager = True
        yield app


@pytest.fixture
def lenient_msgspec():
    encoder = msgspec.json.Encoder(enc_hook=str)
    register("msgspec", encoder.encode, msgspec.json.decode, "application/x-msgspec", "binary")
    yield
    unregister("msgspec")


@pytest.mark.usefixtures("lenient_msgspec")
@pytest.mark.parametrize("name", [*SERIALIZERS, "msgspec"])
def test_every_serializer_takes_a_signature(name):
    one = signature("add", (1,)).on_error(signature("alarm"))
    call = (one, {"then": [one | chord([one, one], one)]})
    serializer = find_serializer(name)
    read = serializer.loads(serializer.dumps(call))
    assert json.loads(json.dumps(read)) == json.loads(json.dumps(call))


def test_models_are_validated_beside_annotations_that_are_not_imported(app):
    @app.task(pydantic=True)
    def double(order: "Order", price: "Decimal | None" = None) -> "Order":
        return Order(count=2 * order.count)

    assert double.delay({"count": "2"}).get() == {"count": 4}


def test_an_eager_stream_gives_the_chunks_and_then_the_error(app):
    @app.task(bind=True)
    def speak(self, *_):
        self.emit("one")
        self.emit("two")
        raise ValueError("hoarse")

    for result in (speak.delay(), group(speak.s()).delay()[0]):
        stream = result.stream(after=1)
        assert next(stream).data == "two"
        with pytest.raises(ValueError, match="hoarse"):
            next(stream)

    async def first():
        return (await anext(speak.delay().astream())).data

    assert asyncio.run(first()) == "one"


def test_an_eager_task_may_wait_only_where_a_worker_may(app):
    @app.task
    def one():
        return 1

    @app.task
    def waits(how):
        calls = {"apply": one.apply, "delay": one.delay, "group": group(one.s()).delay}
        return calls[how]().get()

    assert waits.delay("apply").get() == 1
    for how in ("delay", "group"):
        with pytest.raises(WaitInsideTask):
            waits.delay(how).get()
