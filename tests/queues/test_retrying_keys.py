"""Every way of retrying respects a unique key, and says what it did."""


def fail_next(queue):
    [job] = queue.pull_batch(1, timeout=5)
    job.fail(ValueError("no"), retry=False)
    return job.id


def test_dead_letters_with_one_key_come_back_one_at_a_time(queue):
    for number in range(5):
        queue.add("sync", number, unique_key="k")
        fail_next(queue)
    done = []
    for left in reversed(range(5)):
        assert (queue.retry_dead_letters(), queue.retry_dead_letters()) == (1, 0)
        assert len(queue.dead_letters()) == left
        [job] = queue.pull_batch(5, timeout=5)
        done.append(job.data)
        job.ack()
    assert sorted(done) == list(range(5))


def test_a_newer_holder_keeps_a_dead_letter_and_its_dependants_where_they_are(app, queue):
    dead = queue.add("sync", 1, unique_key="k")
    dependant = queue.add("report", 2, depends_on=[dead.id])
    fail_next(queue)
    queue.add("sync", 3, unique_key="k")
    assert queue.retry_dead_letters() == queue.retry_dead_letters(dead.id) == 0
    assert not app.job(dead.id).retry()
    assert not app.job(dependant.id).retry()
    assert app.counts() == {"work": {"waiting": 1, "failed": 2}}
