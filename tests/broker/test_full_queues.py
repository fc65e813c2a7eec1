"""RabbitMQ queues that are full, or that drop a message after some redeliveries."""

import json
import time
from contextlib import closing

import pytest
from kombu import Connection

from chervil.broker.client import hand_back
from chervil.broker.dead_letters import dead_letter, replay
from chervil.broker.transports import Requeue
from chervil.exceptions import MessageRefused
from chervil.protocol import TaskMessage
from tests.support.brokers import rabbitmqctl
from tests.support.project import LEASE
from tests.support.waiting import wait_until

PATIENCE = 30
LIMITS = {"max-length": 3, "overflow": "reject-publish", "delivery-limit": 3}


@pytest.fixture(scope="module")
def limited(rabbit):
    """Queues named `limited...` have little room, and RabbitMQ 4's delivery limit, only lower."""
    rabbitmqctl(rabbit, "set_policy", "--apply-to", "queues", "limited", "^limited", json.dumps(LIMITS))
    # A message that expires into a full queue is tried again after 2 s, and not after three minutes.
    setting = "application:set_env(rabbit, dead_letter_worker_publisher_confirm_timeout, {})."
    rabbitmqctl(rabbit, "eval", setting.format(2_000))
    yield rabbit
    rabbitmqctl(rabbit, "eval", setting.format(180_000))


@pytest.fixture
def limited_fleet(new_fleet, limited):
    fleet = new_fleet(broker=limited.url, task_default_queue_type="quorum")
    fleet.queue = fleet.settings["task_default_queue"] = f"limited-{fleet.queue}"
    return fleet


def full_at(fleet, length):
    arguments = {"x-max-length": length, "x-overflow": "reject-publish"}
    fleet.settings["task_queues"] = {fleet.queue: {"queue_arguments": arguments}}


def test_countdowns_that_find_the_delay_queues_full_run_once_and_on_time(limited_fleet):
    fleet = limited_fleet
    t, worker = fleet.producer(), fleet.worker()
    transport, due_at, results = t.app.client.broker.transport, {}, []
    for number in range(15):
        wait_until(lambda: transport.size(fleet.queue) == 0)
        due_at[number] = time.time() + 3
        results.append(t.mark.apply_async((number,), countdown=3))
    assert [result.get(timeout=PATIENCE) for result in results] == list(range(15))
    assert sorted(fleet.keys("start")) == list(range(15))
    assert all(start.at >= due_at[start.key] for start in fleet.ledger("start"))
    assert worker.stop() == 0


def test_what_a_consumer_could_not_hand_back_outlives_it(limited_fleet):
    fleet = limited_fleet
    t = fleet.producer()
    transport = t.app.client.broker.transport
    with closing(transport.consumer([fleet.queue], 0.5)) as consumer, closing(consumer.listen()):
        count = 0
        while consumer.next_due() is None:
            t.add.delay(1, 1)
            count += 1
            [delivery] = wait_until(lambda: consumer.fetch([fleet.queue], 1, 1))
            consumer.hand_back([Requeue(delivery, 3_600)])
            assert count < 20
    wait_until(lambda: transport.size(fleet.queue) == 1)
    assert transport.size(f"{fleet.queue}.delay.2048000") == count - 1


def test_a_message_outlives_many_workers_that_took_it_and_died(limited_fleet):
    fleet = limited_fleet
    t = fleet.producer()
    transport = t.app.client.broker.transport
    t.add.delay(1, 2)
    for _ in range(LIMITS["delivery-limit"] + 3):
        consumer = transport.consumer([fleet.queue], 0.3)
        consumer.listen().close()
        [delivery] = wait_until(lambda: consumer.fetch([fleet.queue], 1, 1))  # noqa: B023
        assert delivery.losses == 0
        consumer._disconnect()


@pytest.mark.parametrize("has_classic_delay_queue", [False, True])
def test_a_delayed_message_that_comes_due_at_a_full_classic_queue_waits(
    new_fleet, limited, has_classic_delay_queue
):
    fleet = new_fleet(broker=limited.url)
    full_at(fleet, 1)
    if has_classic_delay_queue:
        way_back = {
            "x-message-ttl": 500,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": fleet.queue,
        }
        with Connection(limited.url) as connection:
            connection.default_channel.queue_declare(
                f"{fleet.queue}.delay.500", durable=True, auto_delete=False, arguments=way_back
            )
    t = fleet.producer()
    transport = t.app.client.broker.transport
    t.mark.delay("delayed")
    with closing(transport.consumer([fleet.queue], LEASE)) as consumer, closing(consumer.listen()):
        [delivery] = consumer.fetch([fleet.queue], 1, 1)
        t.mark.delay("filler")
        consumer.hand_back([Requeue(delivery, 0.5)])
    surely_due = time.time() + 1
    wait_until(lambda: time.time() > surely_due)
    fleet.worker()
    fleet.wait_for("end", count=2)


def test_a_replay_that_fills_the_queue_leaves_exactly_the_rest(new_fleet, rabbit):
    fleet = new_fleet(broker=rabbit.url)
    full_at(fleet, 2)
    broker = fleet.producer().app.client.broker
    messages = [broker.tasks.build(TaskMessage("tasks.add", (1, 1))) for _ in range(5)]
    broker.send(
        [dead_letter(broker.conf, fleet.queue, each.to_envelope(), ValueError()) for each in messages]
    )
    with pytest.raises(MessageRefused, match="full"):
        replay(broker, fleet.queue, None, 10)
    assert [broker.transport.size(each) for each in (fleet.queue, f"{fleet.queue}.dead")] == [2, 3]


def test_a_move_back_that_fills_the_queue_leaves_exactly_the_rest(new_fleet, rabbit, tmp_path):
    fleet = new_fleet(broker=rabbit.url, store=f"sqlite:///{tmp_path / 'jobs.db'}")
    full_at(fleet, 2)
    t = fleet.producer()
    client = t.app.client
    t.add.delay_many([(1, 1)] * 5)
    with pytest.raises(MessageRefused, match="full"):
        hand_back(client, client.broker)
    assert (client.broker.transport.size(fleet.queue), sum(client.store.count()[fleet.queue].values())) == (
        2,
        3,
    )


def test_a_step_for_a_full_queue_waits_for_room(new_fleet, limited):
    fleet = new_fleet(broker=limited.url)
    full_at(fleet, 1)
    t, other = fleet.producer(), f"{fleet.queue}-other"
    t.add.delay(0, 0)
    result = (t.add.s(1, 1).set(queue=other) | t.add.s(1)).delay()
    first = fleet.worker("-c", 1, "-Q", other)
    assert result.parent.get(timeout=PATIENCE) == 2
    assert first.stop() == 0
    fleet.worker()
    assert result.get(timeout=PATIENCE) == 3
