"""What a caller gets back: values, errors, retries and states. The tests share a worker on each store."""

import math
import uuid
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from datetime import time as time_of_day
from decimal import Decimal

import pytest
import uuid_utils.compat

from tests.support.project import Project
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", params=["sqlite", "redis", "postgres"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    if request.param == "sqlite":
        url = f"sqlite:///{folder}/jobs.db"
    else:
        url = f"{request.getfixturevalue(f'{request.param}_server').url}?prefix=calls_{uuid.uuid4().hex[:12]}"
    with pytest.MonkeyPatch.context() as monkeypatch, closing(Project(folder, monkeypatch)) as project:
        core = project.load("core", url)
        project.worker("-n", "one@here", "-Q", "default,elsewhere")
        yield project, core


@pytest.fixture
def project(served):
    return served[0]


@pytest.fixture
def core(served):
    return served[1]


def test_values_keep_their_types(core):
    values = [
        datetime(2025, 1, 2, 3, 4, tzinfo=UTC),
        datetime(2025, 1, 2, 3, 4),
        date(2025, 1, 2),
        time_of_day(3, 4),
        Decimal("1.10"),
        uuid.uuid4(),
        uuid_utils.compat.uuid7(),
        b"\xff\x00",
        2**80,
        {"__type__": "date", "__value__": "2025-01-02"},
        "x" * 3_000_000,
    ]
    returned = core.echo.delay_many([(value,) for value in values]).get(timeout=30)
    assert [(type(each), each) for each in returned] == [(type(each), each) for each in values]


def test_nan_is_kept(core):
    assert math.isnan(core.echo.delay(math.nan).get(timeout=20))


def test_a_generators_items_become_a_list(core):
    assert core.countdown_from.delay(3).get(timeout=20) == [3, 2, 1]


def test_a_failure_is_raised_as_itself_and_is_a_dead_letter(project, core):
    result = core.fail.delay("milk")
    with pytest.raises(core.ShopError) as raised:
        result.get(timeout=20)
    assert raised.value.args == ("no milk", 7)
    assert "raise ShopError(item, code=7)" in str(raised.value.__cause__)
    assert (result.state, result.failed(), result.name) == ("FAILURE", True, core.fail.name)
    assert isinstance(result.get(propagate=False), core.ShopError)

    [dead] = [each for each in core.app.dead_letters() if each.name == core.fail.name]
    assert (dead.id, dead.args, type(dead.error)) == (result.id, ["milk"], core.ShopError)
    assert dead.retry()
    project.wait_for("start", "milk", count=2)


def test_an_ignored_result_is_not_encoded_and_leaves_no_record(project, core):
    result = core.unencodable_but_ignored.delay("a")
    assert result.get() is None
    project.wait_for("end", "a")
    wait_until(lambda: core.app.job(result.id) is None)


def test_a_job_that_recovers_keeps_its_earlier_errors(core):
    recovered = core.flaky.delay("recovers", failures=2)
    assert recovered.get(timeout=20) == 2
    assert [repr(past.error) for past in core.app.job(recovered.id).history()] == ["OSError('recovers')"] * 2


def test_the_last_retry_raises_its_error(project, core):
    with pytest.raises(OSError, match="never"):
        core.flaky.delay("never", failures=9).get(timeout=20)
    assert [line.retries for line in project.ledger("start", "never")] == [0, 1, 2]


def test_a_retry_can_change_arguments_and_queue(core):
    assert core.retry_with.delay("first").get(timeout=20) == ["second", {"seen": "first"}, "elsewhere"]


def test_a_job_that_waits_for_its_retry_shows_its_error(core):
    waiting = core.flaky.delay("later", failures=1, countdown=3600)
    wait_until(lambda: waiting.state == "RETRY")
    assert repr(waiting.result) == "OSError('later')"
    assert core.app.job(waiting.id).state == "delayed"


def test_autoretry_backs_off(project, core):
    with pytest.raises(ConnectionResetError) as raised:
        core.always_down.delay("db").get(timeout=20)
    assert raised.value.errno == 104
    first, second, third = (line.at for line in project.ledger("start", "db"))
    assert second - first >= 0.1
    assert third - second >= 0.2


def test_the_request_describes_the_job(core):
    eta = datetime.now(UTC) + timedelta(seconds=0.3)
    seen = core.describe.apply_async(task_id="mine", headers={"on": date(2025, 1, 2)}, eta=eta).get(
        timeout=20
    )
    assert datetime.now(UTC) >= eta
    assert seen == {
        "id": "mine",
        "task": core.describe.name,
        "retries": 0,
        "headers": {"on": date(2025, 1, 2)},
        "root_id": "mine",
        "parent_id": None,
        "hostname": "one@here",
        "eta": eta.isoformat(),
        "called_directly": False,
    }


def test_a_job_knows_the_job_that_sent_it(core):
    parent = core.send_describe.delay()
    child = core.app.AsyncResult(parent.get(timeout=20)).get(timeout=20)
    assert (child["parent_id"], child["root_id"]) == (parent.id, parent.id)


def test_states_that_a_task_reports(project, core):
    result = core.progress.delay()
    wait_until(lambda: result.state == "STARTED")
    project.open_gate("halfway")
    wait_until(lambda: (result.state, result.info) == ("PROGRESS", {"done": 1}))
    project.open_gate("done")
    assert (result.get(timeout=20), result.state) == (None, "SUCCESS")


def test_ignore_leaves_the_state_that_the_task_set(core):
    ignored = core.give_up.delay()
    assert (ignored.get(timeout=20), ignored.state) == ("nothing to do", "SKIPPED")
