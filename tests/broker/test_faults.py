"""Crashes, outages and bad messages, on each broker."""

import json
import os
import random
import signal
import time
from base64 import b64encode
from contextlib import closing

import amqp
import pytest
import redis

from chervil.broker.dead_letters import oldest_letters
from chervil.broker.routing import Route
from chervil.broker.transports import OutgoingMessage, Requeue
from chervil.exceptions import (
    ChordError,
    ContentDisallowed,
    InvalidOption,
    NotRegistered,
    RemoteError,
    SignatureInvalid,
    TaskRevokedError,
    TimeLimitExceeded,
    WorkerLostError,
)
from chervil.protocol import Message, TaskFormat, TaskMessage
from tests.support.brokers import BASIC_GET
from tests.support.project import LEASE
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

PATIENCE = 30
FROM_RUST = (
    b'{"headers": {"task": "tasks.add", "id": "550e8400-e29b-41d4-a716-446655440000", "lang": "rust"}, '
    b'"properties": {"delivery_mode": 2}, "body": "W1sxLDJdLHt9XQ==", '
    b'"content-type": "application/json", "content-encoding": "utf-8"}'
)


@pytest.fixture
def served(module_fleet):
    """One worker for the tests that leave it as it was. Each starts with no ledger and no dead letters."""
    fleet, t = module_fleet, module_fleet.producer()
    if not fleet.workers:
        fleet.worker(unknown_task_grace=0.6)
    t.add.delay(1, 1).get(timeout=PATIENCE)  # by which time the last test's dead letters are written
    t.app.client.broker.transport.purge(f"{fleet.queue}.dead")
    (fleet.folder / "ledger").write_text("")
    return fleet


def letters(t, fleet, count):
    broker = t.app.client.broker
    wait_until(lambda: broker.transport.size(f"{fleet.queue}.dead") >= count)
    return oldest_letters(broker, fleet.queue, 100)


def send(t, fleet, message):
    t.app.client.broker.send([OutgoingMessage.of(message, Route.to(fleet.queue))])


def test_a_message_that_breaks_a_celery_worker_runs(served):
    t = served.producer()
    result = t.app.AsyncResult("550e8400-e29b-41d4-a716-446655440000")
    result.forget()
    t.app.client.broker.send([OutgoingMessage(Route.to(served.queue), FROM_RUST)])
    assert result.get(timeout=PATIENCE) == 3


def test_a_killed_worker_loses_no_message_and_no_at_most_once_task_starts_again(fleet):
    t = fleet.producer()
    held, at_most_once = t.gated.delay("held"), t.gated_once.delay("once")
    results = t.mark.delay_many([(n, 0.002) for n in range(300)])
    first = fleet.worker("-c", 3)
    for key in ("held", "once"):
        fleet.wait_for("start", key)
    fleet.wait_for("end", count=50)
    first.signal(signal.SIGKILL)
    for key in ("held", "once"):
        fleet.open_gate(key)
    fleet.worker()
    assert results.get(timeout=PATIENCE) == list(range(300))
    assert held.get(timeout=PATIENCE) == "held"
    with pytest.raises(WorkerLostError, match="acks_late"):
        at_most_once.get(timeout=PATIENCE)
    assert len(fleet.ledger("start", "once")) == 1


def test_a_lost_reply_and_many_stops_lose_and_repeat_nothing(new_fleet, server):
    with Proxy(server.port) as proxy:
        fleet = new_fleet(broker=server.url)
        t, through_proxy = fleet.producer(), proxy.url_for(server.url)
        results = t.mark.delay_many([(n, 0.002) for n in range(400)])
        proxy.swallow_next_reply(b"\r\nfetch\r\n" if "redis" in server.url else BASIC_GET)
        moments = random.Random(2)
        for _ in range(4):
            worker = fleet.worker("-c", 1, broker=through_proxy)
            wait_until(lambda: proxy.swallowed)
            fleet.wait_for("end", count=min(len(fleet.ledger("end")) + moments.randrange(30), 400))
            assert worker.stop() == 0
        fleet.worker()
        assert results.get(timeout=PATIENCE) == list(range(400))
    assert sorted(fleet.keys("start")) == list(range(400))


def test_on_redis_a_task_that_outlasts_its_lease_runs_once(new_fleet):
    fleet = new_fleet()
    workers = [fleet.launch_worker("chervil", "-c", 1) for _ in range(2)]
    assert fleet.producer().mark.delay("long", 1.75 * LEASE).get(timeout=PATIENCE) == "long"
    assert len(fleet.ledger("start")) == 1
    assert all(worker.is_alive and "Lost" not in worker.log for worker in workers)


def test_a_long_task_comes_back_when_its_worker_dies_after_renewing_it(fleet):
    t = fleet.producer()
    first, result = fleet.worker(worker_lease=1), t.gated.delay("held")
    [start] = fleet.wait_for("start")
    wait_until(lambda: time.time() > start.at + 1.5)
    first.signal(signal.SIGKILL)
    fleet.open_gate("held")
    fleet.worker(worker_lease=1)
    assert result.get(timeout=PATIENCE) == "held"


def test_a_delayed_message_reaches_celery_after_a_move_back(fleet):
    t = fleet.producer()
    result = t.mark.delay("later")
    with (
        closing(t.app.client.broker.transport.consumer([fleet.queue], LEASE)) as ours,
        closing(ours.listen()),
    ):
        ours.hand_back([Requeue(*ours.fetch([fleet.queue], 1, 1), 0.5)])
    surely_due = time.time() + 0.5
    # Celery's workers look for what is overdue when they start, and then only every 100 s.
    wait_until(lambda: time.time() > surely_due)
    fleet.worker(library="celery")
    assert result.get(timeout=PATIENCE) == "later"
    assert [start.library for start in fleet.ledger("start")] == ["celery"]


def test_a_distant_eta_is_neither_held_nor_fetched_again_and_again(fleet, server):
    t = fleet.producer()
    result = t.mark.apply_async(("next week",), countdown=7 * 86_400)
    assert fleet.launch("chervil", "worker", "--burst").wait() == 0
    transport = t.app.client.broker.transport
    assert (transport.size(fleet.queue), result.state) == (0, "PENDING")
    if "redis" in server.url:
        with redis.Redis.from_url(server.url) as client:
            [(_, due_at)] = client.zscan_iter("chervil.parked", match=f"*{fleet.queue}")
        assert due_at == pytest.approx(time.time() + 7 * 86_400, abs=60)
    else:
        assert transport.size(f"{fleet.queue}.delay.{125 * 2**22}") == 1  # six days


def test_a_slow_task_holds_up_no_message_that_another_worker_could_run(fleet):
    t = fleet.producer()
    fleet.worker("-c", 1)
    t.add.delay_many([(1, 1)] * 500).get(timeout=PATIENCE)  # so that it takes many at a time
    results = t.group([t.gated.s("slow"), *(t.add.s(n, 0) for n in range(50))]).delay()
    fleet.wait_for("start", "slow")
    fleet.worker("-c", 1)
    assert [result.get(timeout=PATIENCE) for result in results.results[1:]] == list(range(50))


def test_a_poison_message_is_lost_three_times_and_then_fails_its_chain(fleet):
    t = fleet.producer()
    fleet.worker()
    result = (t.crash.s("poison") | t.add.s(1)).delay()
    with pytest.raises(WorkerLostError, match="3 times"):
        result.get(timeout=PATIENCE)
    with pytest.raises(WorkerLostError, match="acks_late"):
        t.once.delay("once").get(timeout=PATIENCE)
    assert fleet.keys("start") == ["poison"] * 3 + ["once"]
    assert [letter.task for letter in letters(t, fleet, 2)] == ["tasks.crash", "tasks.once"]


def test_a_hard_limit_answers_the_result_the_chord_and_the_errback(served):
    t, theirs = served.producer(), served.producer("celery")
    slow = t.mark.s("slow", 60).set(time_limit=0.2).on_error(t.on_error.s("member"))
    result = t.chord([slow, t.add.s(1, 1)], t.total.s()).delay()
    with pytest.raises(ChordError, match="TimeLimitExceeded"):
        result.get(timeout=PATIENCE, follow_parents=False)
    with pytest.raises(TimeLimitExceeded):
        result.get(timeout=PATIENCE)
    assert served.wait_for("errback")[0].error == "TimeLimitExceeded"
    with pytest.raises(theirs.errors.TimeLimitExceeded):
        theirs.app.AsyncResult(result.parent[0].id).get(timeout=PATIENCE)
    with pytest.raises(TimeLimitExceeded):
        t.nap.apply_async((60,), time_limit=0.2).get(timeout=PATIENCE)
    with pytest.raises(TaskRevokedError, match="expired"):
        (t.add.s(1, 1).set(expires=-1) | t.add.s(1)).delay().get(timeout=PATIENCE)


def test_bad_messages_are_set_aside_with_their_bytes(served, server):
    t, worker = served.producer(), served.workers[0]

    def spoiled(body=None, **headers):
        message = TaskFormat().build(TaskMessage("tasks.mark", ("bad",)))
        message.headers |= headers
        message.body = body or message.body
        return message

    bad = [
        spoiled(b"not JSON"),
        spoiled(compression="application/x-gzip"),
        spoiled(id=None),
        spoiled(eta="the day after tomorrow"),
        spoiled(timelimit="soon"),
    ]
    for message in bad:
        send(t, served, message)
    if "redis" in server.url:
        raw = [b"\xff not an envelope", FROM_RUST.replace(b"rust", b"\xff\xfe")]
        with redis.Redis.from_url(server.url) as client:
            client.lpush(served.queue, *raw)
        bodies = [b64encode(message.body) for message in bad]
    else:
        raw, bodies = [], [message.body for message in bad]
        with amqp.Connection(f"127.0.0.1:{server.port}", confirm_publish=True) as connection:
            for headers in ({b"\xff\xfe": 1}, {"task": b"\xff\xfe", "id": "1"}):
                message = amqp.Message(b"[[], {}, {}]", application_headers=headers)
                connection.channel().basic_publish(message, routing_key=served.queue)
    assert t.add.delay(1, 2).get(timeout=PATIENCE) == 3
    found = letters(t, served, 7)
    assert all(letter.reason.startswith("DecodeError") for letter in found), found
    assert all(any(each in letter.raw for letter in found) for each in [*raw, *bodies])
    assert worker.is_alive
    assert "while it ran" not in worker.log
    assert not served.ledger("start")


def test_a_malformed_step_fails_its_task_and_not_the_worker(served):
    t, worker = served.producer(), served.workers[0]
    good = dict(t.add.s(1))
    steps = [{}, good | {"subtask_type": "loop"}, good | {"options": {"task_id": []}}, good | {"options": 3}]
    tasks = [
        TaskMessage("tasks.add", (1, 1), **{field: [step]})
        for step in steps
        for field in ("chain", "callbacks")
    ]
    for task in tasks:
        send(t, served, TaskFormat().build(task))
    for task in tasks:
        with pytest.raises(InvalidOption):
            t.app.AsyncResult(task.id).get(timeout=PATIENCE)
    assert "while it ran" not in worker.log


def test_a_retry_shows_neither_its_next_arguments_nor_the_brokers_notes(served, redis_server):
    t = served.producer()
    result = t.retry_with.delay("private")
    served.wait_for("start", "private")
    with redis.Redis.from_url(redis_server.url) as client:
        stored = json.loads(client.get(f"celery-task-meta-{result.id}"))
    served.open_gate("private")
    assert (stored["status"], "private" in repr(stored)) == ("RETRY", False)
    assert result.get(timeout=PATIENCE) is None


def test_stored_data_picks_no_code(served, redis_server):
    t = served.producer()
    failure = {"exc_type": "marker", "exc_module": "tests.apps.wire", "exc_message": []}
    with redis.Redis.from_url(redis_server.url) as client:
        client.set(f"celery-task-meta-{served.queue}", json.dumps({"status": "FAILURE", "result": failure}))
    with pytest.raises(RemoteError):
        t.app.AsyncResult(served.queue).get(timeout=PATIENCE)
    calls_marker = b"ctests.apps.wire\nmarker\n(tR."
    headers = {"task": "tasks.add", "id": f"{served.queue}-pickle"}
    send(t, served, Message(calls_marker, "application/x-python-serialize", "binary", headers))
    with pytest.raises(ContentDisallowed):
        t.app.AsyncResult(headers["id"]).get(timeout=PATIENCE)
    assert Message.from_envelope(letters(t, served, 1)[0].raw).body == calls_marker
    assert not served.ledger("marker")


def test_an_unknown_task_waits_for_a_worker_that_knows_it_and_then_fails(served):
    t = served.producer()
    worker = served.workers[0]
    with pytest.raises(NotRegistered):
        t.app.send_task("tasks.missing").get(timeout=PATIENCE)
    assert "for a newer worker" in worker.log


def test_with_keys_only_signed_messages_run_and_nothing_is_readable(fleet, redis_server):
    keys = {"signing_keys": os.urandom(16).hex(), "encryption_keys": os.urandom(16).hex()}
    t = fleet.producer(**keys)
    altered = t.app.client.broker.tasks.build(TaskMessage("tasks.echo", ("altered",)))
    altered.headers["task"] = "tasks.mark"
    send(t, fleet, altered)
    unsigned = fleet.producer().mark.apply_async(("unsigned",), link_error=t.on_error.s("unsigned"))
    fleet.worker(**keys)
    result = t.chord([t.echo.s("a secret"), t.flaky.s(1)], t.echo.s()).delay()
    assert result.get(timeout=PATIENCE) == ["a secret", 1]
    for refused in (altered.headers["id"], unsigned.id):
        with pytest.raises(SignatureInvalid):
            t.app.AsyncResult(refused).get(timeout=PATIENCE)
    assert not fleet.ledger("start")
    assert not fleet.ledger("errback")
    with redis.Redis.from_url(redis_server.url) as client:
        assert b"secret" not in client.get(f"celery-task-meta-{result.id}")


def test_a_worker_rides_out_a_broken_connection(new_fleet, server):
    with Proxy(server.port) as proxy:
        fleet = new_fleet(broker=proxy.url_for(server.url))
        t, worker = fleet.producer(), fleet.worker()
        held = t.gated.delay("held")
        fleet.wait_for("start")
        proxy.reset()
        worker.wait_for_log("Connected to")
        fleet.open_gate("held")
        assert (held.get(timeout=PATIENCE), t.add.delay(1, 2).get(timeout=PATIENCE)) == ("held", 3)


def test_a_celery_worker_restores_no_message_that_ours_is_running_and_ours_restores_its(new_fleet):
    options = {"visibility_timeout": LEASE / 2, "global_keyprefix": f"{os.urandom(4).hex()}:"}
    fleet = new_fleet(broker_transport_options=options, task_acks_late=True)
    t, theirs = fleet.producer("celery"), fleet.worker(library="celery")
    result = t.gated.delay("held")
    fleet.wait_for("start")
    theirs.signal(signal.SIGKILL)
    fleet.worker("-c", 1)
    start = fleet.wait_for("start", count=2)[-1]
    wait_until(lambda: time.time() > start.at + LEASE)
    fleet.worker(library="celery")
    assert t.add.delay(1, 1).get(timeout=PATIENCE) == 2
    fleet.open_gate("held")
    assert (result.get(timeout=PATIENCE), len(fleet.ledger("start"))) == ("held", 2)
