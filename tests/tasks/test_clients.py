"""Clients across threads, forks and failures."""

import asyncio
import logging
import multiprocessing
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from chervil import Chervil
from chervil.client import waiter
from chervil.exceptions import StoreUnavailable, TimeoutError
from tests.support.proxy import Proxy
from tests.support.servers import free_port
from tests.support.waiting import wait_until


def test_threads_share_a_client(project, core):
    project.worker()
    with ThreadPoolExecutor(16) as threads:
        values = threads.map(lambda number: core.add.delay(number, 1).get(timeout=30), range(200))
        assert list(values) == list(range(1, 201))


def test_a_wait_ends_with_its_own_job_while_other_threads_wait_on(project, core):
    project.worker("-c", 2)
    core.add.delay(1, 1).get(timeout=20)  # the next caller finds a listener, and waits on its own thread
    first, second = core.work.delay("first", gate="first"), core.work.delay("second", gate="second")
    watches = core.app.client._notifier._watches
    with ThreadPoolExecutor() as threads:
        waits = []
        for result in (first, second):
            waits.append(threads.submit(result.get, timeout=60))
            wait_until(lambda: len(watches) == len(waits))
        project.open_gate("first")
        try:
            assert waits[0].result(timeout=20) == "first"
        finally:
            project.open_gate("second")
        assert waits[1].result() == "second"


@pytest.mark.parametrize("store_kind", ["redis", "postgres"])  # SQLite's hints name no job
def test_calls_awaited_in_turn_end_on_notification_alone(project, core, monkeypatch):
    project.worker()
    monkeypatch.setattr(waiter, "POLL_SECONDS", 600)
    for value in [1, 2, "long" * 50_000, None, 3]:
        assert core.echo.delay(value).get() == value
    with pytest.raises(Exception, match="tea"):
        core.fail.delay().get()
    assert core.add.apply_async((1, 2), countdown=0.05).get() == 3
    overtaken, latest = core.add.delay(1, 1), core.add.delay(2, 2)
    assert (latest.get(), overtaken.get()) == (4, 2)

    monkeypatch.setattr(waiter, "PROMPT_SECONDS", 600)
    assert core.add.delay(0, 1).get() == 1
    watched = core.add.delay(3, 3)
    wait_until(lambda: core.app.AsyncResult(watched.id).ready())
    assert core.work.delay_many([("slow", 0.05)]).get() == ["slow"]  # its wait takes the other's hint too
    assert watched.get() == 6


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forks_of_a_used_client_work_and_make_their_own_ids(project, core):
    project.worker()
    assert core.add.delay(1, 1).get(timeout=20) == 2

    def use(number):
        assert core.add.delay_many([(number, 0)] * 200).get(timeout=30) == [number] * 200

    forks = [multiprocessing.get_context("fork").Process(target=use, args=[number]) for number in range(3)]
    for fork in forks:
        fork.start()
    use(9)
    for fork in forks:
        fork.join(60)
    assert [fork.exitcode for fork in forks] == [0] * 3
    assert core.app.counts() == {"default": {"completed": 801}}


def test_a_closed_app_can_be_used_again(project, core):
    project.worker()
    result = core.add.delay(1, 1)
    result.get(timeout=20)
    core.app.close()
    assert pickle.loads(pickle.dumps(result)).get(timeout=0) == 2
    result.forget()
    assert (core.app.job(result.id), result.state) == (None, "PENDING")


def test_a_result_can_be_awaited_before_its_job_exists(project, core):
    project.worker()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(core.app.AsyncResult("later").get, timeout=30)
        with pytest.raises(TimeoutError, match=r"0\.05 s"):
            core.app.AsyncResult("later").get(timeout=0.05)
        core.add.apply_async((1, 2), task_id="later")
        assert waiting.result() == 3


def test_a_long_wait_says_once_that_no_worker_serves_the_queue(project, sqlite_url, caplog):
    core = project.load("core", sqlite_url)
    project.worker("-c", 1)
    core.work.delay("occupies the worker", gate="never")
    results = [core.add.apply_async((1, 2), queue=queue) for queue in ("default", "lonely one", "lonely one")]
    with caplog.at_level(logging.WARNING), ThreadPoolExecutor() as threads:
        waits = [threads.submit(result.get, timeout=7.5) for result in results]
        wait_until(lambda: all(wait.done() for wait in waits))
    [message] = caplog.messages
    assert message.endswith("chervil -A tests.apps.core worker -Q 'lonely one'")


@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
@pytest.mark.parametrize("server", ["closed", "silent"])
def test_with_the_store_down_a_call_raises(scheme, server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if server == "silent" else free_port()
        app = Chervil(store=f"{scheme}://user:secret@127.0.0.1:{port}/0", store_timeout=0.3)

        async def many():
            return await asyncio.gather(*(app.asend_task("t") for _ in range(50)), return_exceptions=True)

        with pytest.raises(StoreUnavailable, match=str(port)) as raised:
            app.send_task("t")
        assert raised.value.is_retryable
        assert "secret" not in str(raised.value)
        assert {type(each) for each in asyncio.run(many())} == {StoreUnavailable}


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_a_lost_reply_leaves_one_job(new_store_url, kind):
    url = new_store_url(kind)
    with Proxy(urlsplit(url).port) as proxy, Chervil(store=proxy.url_for(url)) as app:
        app.counts()
        proxy.swallow_next_reply(b"only-once")
        app.send_task("t", task_id="only-once")
        assert (proxy.swallowed, app.counts()) == (1, {"default": {"waiting": 1}})
