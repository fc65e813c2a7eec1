"""What operators do, with no app code loaded."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from chervil import Chervil
from chervil.exceptions import InvalidOption
from tests.support.leftovers import leftovers


def test_jobs_are_listed_by_state_name_and_tag_in_pages(app, queue):
    queue.add_bulk({"name": "ab"[n % 2], "data": n, "tags": ["low"] if n < 3 else []} for n in range(7))
    first = queue.get_jobs("waiting", limit=4)
    rest = queue.get_jobs("waiting", limit=4, cursor=first.cursor)
    assert ([job.data for job in first + rest], rest.cursor) == (list(range(7)), None)
    assert {job.data for job in queue.get_jobs(name="b")} == {1, 3, 5}
    assert {job.data for job in queue.get_jobs(tag="low")} == {0, 1, 2}
    assert queue.get_job(first[0].id).data == 0
    assert app.queue("other").get_job(first[0].id) is None


def test_settings_changed_at_once_all_hold(queue):
    changes = [queue.pause, lambda: queue.set_rate_limit("6000/s"), lambda: queue.set_concurrency(1)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda change: change(), changes))
    limits = queue.get_limits()
    assert (queue.is_paused(), limits.rate, limits.concurrency) == (True, 6000, 1)
    queue.add_bulk([("a", 1), ("a", 2)])
    assert queue.pull() is None
    queue.resume()
    assert len(queue.pull_batch(2)) == 1


def test_group_limits_widen_one_key_or_all(queue):
    queue.add_bulk({"name": "a", "data": key, "group_key": key} for key in "xxxxyyyy")
    queue.set_group_limits("x", concurrency=3)
    held = queue.pull_batch(8)
    assert sorted(job.data for job in held) == list("xxxy")
    queue.set_group_limits(concurrency=2)
    assert [job.data for job in queue.pull_batch(8)] == ["y"]
    queue.clear_group_limits("x")
    assert list(queue.get_group_limits()) == [None]


def test_dead_letters_are_retried_or_purged(queue):
    jobs = queue.add_bulk([("a", n) for n in range(3)], max_attempts=1)
    for job in queue.pull_batch(3):
        job.fail("no")
    assert queue.retry_dead_letters(jobs[0].id) == 1
    assert queue.retry_dead_letters() == 2
    for job in queue.pull_batch(3):
        job.fail("no")
    assert len(queue.dead_letters()) == queue.purge_dead_letters() == 3


def test_a_job_that_waits_for_two_dead_letters_comes_back_with_them(queue):
    parents = queue.add_bulk([("part", n) for n in range(2)], max_attempts=1)
    whole = queue.add("whole", depends_on=[job.id for job in parents])
    for job in queue.pull_batch(2):
        job.fail("no")
    assert queue.retry_dead_letters() == 3
    assert whole.state == "blocked"
    assert [job.data for job in queue.pull_batch(3)] == [0, 1]


def test_drain_clean_and_obliterate(store_url, queue):
    queue.add_bulk([("a", 1), ("a", 2)])
    queue.pull().ack()
    running = queue.pull()
    queue.add_bulk([("a", n) for n in range(3)], group_key="k")
    queue.add("a", delay=60)
    assert queue.drain() == 4
    assert (queue.clean(older_than=60), queue.clean()) == (0, 1)
    queue.set_group_limits(concurrency=2)
    with pytest.raises(InvalidOption, match="force=True"):
        queue.obliterate()
    assert queue.obliterate(force=True) == 1
    assert not running.refresh()
    queue.app.client.store.tick(1)
    queue.app.close()
    assert [each for each in leftovers(store_url) if not re.search("history|map-expiry", each)] == []


def test_signed_jobs_of_queues_and_tasks_can_be_changed(store_url):
    with Chervil("test", store=store_url, signing_keys={"k": "s" * 32}) as app:
        queue = app.queue("default")
        job = queue.add("a", "old")
        task_job = app.job(app.send_task("shop.add", (1, 2)).id)
        assert job.change_data("new")
        assert task_job.change_data({"args": [3], "kwargs": {"y": 4}})
        assert task_job.change_priority(5)
        assert [(each.id, each.data) for each in queue.pull_batch(2)] == [(job.id, "new")]
        changed = app.job(task_job.id)
        assert (changed.data, changed.priority) == ({"args": [3], "kwargs": {"y": 4}}, 5)
        assert not job.promote()


def test_changed_arguments_keep_the_serializer_of_their_job(store_url):
    with Chervil("test", store=store_url, accept_content=["json", "pickle"]) as app:
        job = app.job(app.send_task("shop.mark", ({1},), serializer="pickle").id)
        assert job.change_data({"args": [{2}, (3, 4)], "kwargs": {}})
        assert job.args == [{2}, (3, 4)]


def test_arguments_that_the_task_cannot_take_change_nothing(app):
    job = app.job(app.task(name="shop.add")(lambda x, y: x + y).delay(1, 2).id)
    with pytest.raises(TypeError):
        job.change_data({"args": [1, 2, 3], "kwargs": {}})
    assert app.job(job.id).args == [1, 2]


def test_an_app_without_the_keys_cannot_change_a_signed_job(app, store_url):
    with Chervil("test", store=store_url, signing_keys={"k": "s" * 32}) as signing:
        job = signing.queue("default").add("a", "old")
        with pytest.raises(InvalidOption, match="is signed"):
            app.job(job.id).change_data("new")
        assert signing.job(job.id).data == "old"


def test_a_job_that_has_ended_or_gone_takes_no_data(queue):
    done, gone = queue.add("a", "x" * 5_000), queue.add("a", "old")
    queue.pull().ack()
    assert gone.delete()
    assert (done.change_data("new"), gone.change_data("new")) == (False, False)
