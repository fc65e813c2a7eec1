"""A real Celery app's retry starts only once its `RETRY` is stored, whatever the result backend."""

import uuid

import pytest
import redis

from tests.support.project import Project
from tests.support.waiting import wait_until

BACKENDS = ["redis", "redis-pickle", "database", "filesystem"]


@pytest.fixture(scope="module")
def shop(redis_server, tmp_path_factory):
    """One worker, with a task for each backend."""
    own = {"task_default_queue": uuid.uuid4().hex, "accept_content": ["json", "pickle", "text"]}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("C_FORCE_ROOT", "1")
        project = Project(tmp_path_factory.mktemp("retries"), monkeypatch)
        tasks = project.load("celery_retries", redis_server.url, **own)
        tasks.project = project
        project.worker("-c", 2, "--without-mingle")
        yield tasks
        project.close()


def ending(shop, task, *args, **options):
    """Returns what is stored once both attempts are over."""
    task_id = task.apply_async(args, **options).id
    shop.project.wait_for("over", task_id, count=2)
    return task.backend.get_task_meta(task_id, cache=False)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("fails", "state"), [(False, "SUCCESS"), (True, "FAILURE")])
def test_a_slow_write_of_retry_does_not_replace_the_next_attempts_ending(shop, backend, fails, state):
    assert ending(shop, shop.app.tasks[backend], fails)["status"] == state


@pytest.mark.parametrize("how", ["pickle", "text", "compressed", "own connection", "no throw"])
def test_a_retry_keeps_its_options_and_the_arguments_that_it_was_given(shop, how):
    ending(shop, shop.again, how, [])
    assert [each.items for each in shop.project.ledger("again", how)] == [[], ["given"]]


def test_arguments_that_cannot_be_encoded_raise_in_the_task(shop):
    shop.unsendable.delay()
    assert shop.project.wait_for("unsendable")[0].key == "EncodeError"


def test_a_retry_that_meets_an_outage_is_sent_by_a_rerun(shop):
    task_id = shop.cut.delay().id
    assert [each.retries for each in shop.project.wait_for("cut", task_id, count=3)] == [0, 0, 1]


def test_a_retry_is_published_in_the_context_of_its_call(shop):
    ending(shop, shop.hooked)
    assert shop.project.keys("hooked") == ["acme"]


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_retry_keeps_the_options_of_its_own_connection(shop, redis_server, is_pooled):
    shop.elsewhere.delay(prefix := uuid.uuid4().hex, is_pooled)
    with redis.Redis.from_url(redis_server.url) as client:
        wait_until(lambda: client.llen(prefix + shop.app.conf.task_default_queue))


@pytest.mark.parametrize("how", ["retry", "replace"])
def test_a_message_that_is_refused_fails_its_task(shop, how):
    task_id = shop.refused.apply_async([how], link_error=shop.errback.s()).id
    assert "not JSON serializable" in shop.project.wait_for("errback", task_id)[0].error
    stored = shop.app.backend.get_task_meta(task_id, cache=False)
    assert (stored["status"], type(stored["result"])) == ("FAILURE", TypeError)


def test_the_retry_of_a_lost_task_finds_its_state_stored(shop):
    assert shop.project.wait_for("lost", shop.lost.delay().id)[0].state == "RETRY"
