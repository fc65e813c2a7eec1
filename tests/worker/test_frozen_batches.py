"""A job that waits for its batch has not started, so it must not start once its lease is gone."""

import signal

from tests.support.waiting import wait_until


def test_a_frozen_worker_does_not_start_the_batch_that_it_gathered(project, store_url):
    batches = project.load("batches", store_url).batches
    frozen = project.worker("--processes", 1)
    batches.add("job", "running")
    project.wait_for("start")
    gathered = batches.add("job", "gathered")
    wait_until(lambda: gathered.refresh() and gathered.state == "active")
    # Jobs reach a child in order, so once this has started, the other is there too.
    batches.app.send_task("tests.apps.batches.arrive")
    project.wait_for("arrived")
    frozen.freeze(store_url)
    wait_until(lambda: batches.app.client.store.tick(1) or (gathered.refresh() and gathered.losses))
    project.open_gate("go")
    wait_until(lambda: "is not started" in frozen.log or project.ledger("start", "gathered"))
    assert project.keys("start") == ["running"]

    frozen.process.send_signal(signal.SIGCONT)
    gathered.finished(timeout=30)
    assert len(project.ledger("start", "gathered")) == 1
