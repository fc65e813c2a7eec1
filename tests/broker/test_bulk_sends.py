"""A `delay_many` that fails says which of its messages the broker has."""

import asyncio
from urllib.parse import urlsplit

import pytest

from chervil.exceptions import MessageRefused, StoreUnavailable
from tests.support.proxy import Proxy


def test_an_outage_leaves_one_batch_uncertain(new_fleet, server):
    with Proxy(urlsplit(server.url).port) as proxy:
        fleet = new_fleet(broker=proxy.url_for(server.url), store_timeout=2)
        t = fleet.producer()
        t.add.delay(0, 0)
        proxy.refuse()
        # The body is in base64 on Redis, but the headers show the arguments.
        proxy.swallow_next_reply(b"the last straw")
        with pytest.raises(StoreUnavailable) as raised:
            t.add.delay_many([*[(1, 1)] * 1_000, ("the last straw", ""), (1, 1)])
    assert (list(raised.value.stored), list(raised.value.uncertain)) == (list(range(1_000)), [1_000, 1_001])


@pytest.fixture
def with_room_for_three(new_fleet, rabbit):
    fleet = new_fleet(broker=rabbit.url)
    arguments = {"x-max-length": 3, "x-overflow": "reject-publish"}
    return fleet.producer(task_queues={fleet.queue: {"queue_arguments": arguments}})


def test_a_full_queue_says_what_it_took(with_room_for_three):
    with pytest.raises(MessageRefused) as raised:
        with_room_for_three.add.delay_many([(1, 1)] * 5)
    assert (list(raised.value.stored), raised.value.uncertain) == ([0, 1, 2], {})


def test_of_merged_async_calls_only_the_refused_ones_fail(with_room_for_three):
    async def send_all():
        calls = [with_room_for_three.add.adelay(1, 1) for _ in range(5)]
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [isinstance(each, MessageRefused) for each in asyncio.run(send_all())] == [False] * 3 + [True] * 2
