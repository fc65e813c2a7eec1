"""The same calls from either library's producer, to either's workers, and to both on one queue."""

import time
import uuid
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import celery.result
import pytest
import uuid_utils

from tests.apps.wire import Refused
from tests.support.waiting import wait_until

PATIENCE = 30
PAIRS = [
    ("celery", "chervil"),
    ("chervil", "celery"),
    ("celery", "mixed"),
    ("chervil", "mixed"),
    ("chervil", "chervil"),
]


@pytest.fixture(params=PAIRS, ids="-to-".join)
def t(request, standing_fleet):
    producer, served_by = request.param
    return standing_fleet.producer(producer, task_default_queue=standing_fleet.queues[served_by])


@pytest.fixture(params=["celery", "chervil"])
def relay(request, standing_fleet):
    """A producer whose steps each name the library that is to run them."""
    tasks = standing_fleet.producer(request.param, task_default_queue=standing_fleet.queues["mixed"])
    tasks.ours = lambda sig: sig.set(queue=standing_fleet.queues["chervil"])
    tasks.theirs = lambda sig: sig.set(queue=standing_fleet.queues["celery"])
    return tasks


def value_of(sig):
    result = sig.delay()
    if isinstance(result, celery.result.AsyncResult):
        # Celery's `get` can time out on a result that its own worker stored, so ask the backend instead.
        wait_until(result.ready, PATIENCE)
    return result.get(timeout=PATIENCE)


def test_a_result_comes_back(t):
    result = t.add.delay(1, y=2)
    assert result.get(timeout=PATIENCE) == 3
    assert result.state == "SUCCESS"
    assert abs(result.date_done - datetime.now(UTC)) < timedelta(minutes=1)


def test_a_failure_comes_back_as_its_own_exception(t):
    result = t.fail.delay()
    with pytest.raises(Refused) as raised:
        result.get(timeout=PATIENCE)
    assert raised.value.args == ("no", 7)
    assert "in fail" in result.traceback


def test_retries_are_counted_and_run_out(t):
    assert t.flaky.delay(2).get(timeout=PATIENCE) == 2
    with pytest.raises(Refused, match="again"):
        t.flaky.apply_async((9,), retries=4).get(timeout=PATIENCE)


def test_an_eta_is_kept(t, standing_fleet):
    key, due = str(uuid.uuid4()), time.time() + 0.3
    t.mark.apply_async((key,), eta=datetime.fromtimestamp(due, UTC)).get(timeout=PATIENCE)
    [start] = standing_fleet.ledger("start", key)
    assert start.at >= due - 0.01


def test_values_keep_their_types(t):
    values = [
        datetime(2025, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=2))),
        datetime(2025, 1, 2, 3, 4),
        date(2025, 1, 2),
        Decimal("1.10"),
        uuid.uuid4(),
        uuid.UUID(str(uuid_utils.uuid7())),
        b"text",
        b"\xff\x00",
    ]
    names = [type(value).__name__ for value in values]
    assert t.kinds.delay(*values).get(timeout=PATIENCE) == names
    returned = t.echo.delay(values).get(timeout=PATIENCE)
    assert (returned, [type(value).__name__ for value in returned]) == (values, names)


def test_compression_and_headers_arrive(t):
    result = t.describe.apply_async(headers={"tenant": "acme"}, compression="gzip")
    assert result.get(timeout=PATIENCE) == {"root": result.id, "parent": None, "tenant": "acme"}


def test_a_chain_passes_results_on(t):
    result = (t.add.s(1, 1) | t.add.s(2) | t.add.s(3)).delay()
    assert result.get(timeout=PATIENCE) == 7
    assert result.parent.get(timeout=PATIENCE) == 4


def test_a_failed_step_fails_the_rest_of_its_chain(t):
    with pytest.raises(Refused):
        value_of(t.add.s(1, 1) | t.fail.s() | t.add.s(3))


def test_a_group_keeps_its_order(t):
    assert value_of(t.group(t.add.s(n, n) for n in range(6))) == [0, 2, 4, 6, 8, 10]


def test_a_chord_gets_its_members_in_order(t):
    assert value_of(t.chord([t.add.s(n, n) for n in range(6)], t.echo.s())) == [0, 2, 4, 6, 8, 10]


def test_a_chord_in_the_middle_of_a_chain(t):
    assert value_of(t.add.s(1, 1) | t.group(t.add.s(1), t.add.s(2)) | t.total.s() | t.add.s(10)) == 17


def test_a_failed_member_fails_the_chord_and_calls_its_errback(t, standing_fleet):
    key = str(uuid.uuid4())
    result = t.chord([t.add.s(1, 1), t.fail.s()], t.total.s().on_error(t.on_error.s(key))).delay()
    assert standing_fleet.wait_for("errback", key)[0].error == "ChordError"
    with pytest.raises(t.errors.ChordError, match="raised Refused"):
        t.app.AsyncResult(result.id).get(timeout=PATIENCE)


def test_both_kinds_of_errback_are_called(t, standing_fleet):
    key = str(uuid.uuid4())
    result = t.fail.apply_async(link_error=[t.on_error.s(key), t.on_error_id.s()])
    [detailed] = standing_fleet.wait_for("errback", key)
    assert (detailed.failed, detailed.error) == (result.id, "Refused")
    standing_fleet.wait_for("errback", result.id)


def test_a_callback_gets_the_result(t, standing_fleet):
    key = str(uuid.uuid4())
    t.echo.apply_async((key,), link=t.mark.s())
    standing_fleet.wait_for("end", key)


def test_a_replaced_task_ends_as_its_replacement(t):
    assert value_of(t.fan_out.s(3) | t.total.s()) == 6


def test_a_member_can_add_to_its_chord(t):
    assert sorted(value_of(t.chord([t.recruit.s(1), t.echo.s(5)], t.echo.s()))) == [1, 2, 5]


def test_maps_and_chunks(t):
    assert value_of(t.add.starmap([(1, 1), (2, 2)])) == [2, 4]
    assert value_of(t.add.chunks([(n, n) for n in range(3)], 2)) == [[0, 2], [4]]


def test_a_custom_state_is_shown(t, standing_fleet):
    key = str(uuid.uuid4())
    result = t.report.delay(key)
    try:
        wait_until(lambda: result.state == "HALFWAY")
        assert result.info == {"done": 1}
    finally:
        standing_fleet.open_gate(key)


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_nested_workflow_changes_hands_at_every_step(relay, is_flipped):
    t, (a, b) = relay, (relay.theirs, relay.ours) if is_flipped else (relay.ours, relay.theirs)
    inner = t.chord([a(t.add.s(1)), b(t.add.s(2))], a(t.total.s()))
    header = t.group(b(t.add.s(1)) | a(t.add.s(1)), inner)
    assert value_of(a(t.add.s(1, 1)) | header | b(t.echo.s()) | a(t.total.s())) == 11


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_member_that_ends_in_a_group_keeps_its_nesting(relay, is_flipped):
    t, (a, b) = relay, (relay.theirs, relay.ours) if is_flipped else (relay.ours, relay.theirs)
    member = a(t.add.s(1, 1)) | t.group(b(t.add.s(1)), b(t.add.s(2)))
    assert value_of(t.chord([member, b(t.echo.s(9))], a(t.echo.s()))) == [[3, 4], 9]


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_failure_early_in_a_member_reaches_the_steps_after_the_chord(relay, is_flipped):
    t, a = relay, relay.theirs if is_flipped else relay.ours
    header = t.group(a(t.fail.s()) | a(t.add.s(1)), a(t.echo.s(1)))
    result = (header | a(t.total.s()) | a(t.add.s(1))).delay()
    with pytest.raises(t.errors.ChordError):
        t.app.AsyncResult(result.id).get(timeout=PATIENCE)


def test_a_saved_group_is_restored_by_the_other_library(standing_fleet):
    ours, theirs = (
        standing_fleet.producer(library, task_default_queue=standing_fleet.queues["mixed"])
        for library in ("chervil", "celery")
    )
    for saver, reader in ((ours, theirs), (theirs, ours)):
        result = saver.group(saver.add.s(1, 1), saver.add.s(2, 2)).delay()
        result.save()
        assert reader.app.GroupResult.restore(result.id, app=reader.app).get(timeout=PATIENCE) == [2, 4]


def test_protocol_1_works_both_ways(standing_fleet):
    for producer, served_by in PAIRS[:2]:
        t = standing_fleet.producer(
            producer, task_default_queue=standing_fleet.queues[served_by], task_protocol=1
        )
        assert t.add.apply_async((1, 2), countdown=0.1).get(timeout=PATIENCE) == 3
        assert value_of(t.add.s(1, 1) | t.add.s(2) | t.add.s(3)) == 7


def test_both_libraries_share_the_work_of_one_queue(standing_fleet):
    t = standing_fleet.producer(task_default_queue=standing_fleet.queues["mixed"])
    keys = []

    def both_have_run_some():
        keys.extend(more := [str(uuid.uuid4()) for _ in range(10)])
        assert t.mark.delay_many([(key, 0.03) for key in more]).get(timeout=PATIENCE) == more
        starts = [start for start in standing_fleet.ledger("start") if start.key in keys]
        assert len(starts) == len(keys)
        return {start.library for start in starts} == {"celery", "chervil"}

    wait_until(both_have_run_some)
