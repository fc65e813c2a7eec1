"""A worker keeps its clocks while a call to its store or broker gets no answer."""

import sqlite3
from contextlib import closing, contextmanager

import pytest

from chervil.exceptions import TimeLimitExceeded
from tests.support.project import is_gone
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


@contextmanager
def locked(url):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def unreachable(proxy, server):
    proxy.refuse()
    proxy.black_hole()
    yield
    proxy.repoint(server.port)
    proxy.reset()


@pytest.fixture(params=["sqlite", "redis", "postgres", "redis_broker"])
def source(request):
    return request.param


@pytest.fixture
def settings_and_outage(request, source, new_store_url, tmp_path):
    url = new_store_url(source.removesuffix("_broker"))
    if source == "sqlite":
        yield {"store_url": url}, locked(url)
        return
    server = request.getfixturevalue(source.removesuffix("_broker") + "_server")
    with Proxy(server.port) as proxy:
        settings = {"store_url": proxy.url_for(url)}
        if source == "redis_broker":
            url = proxy.url_for(server.url)
            settings = {"store_url": None, "broker": url, "backend": url, "task_default_queue": tmp_path.name}
        yield settings, unreachable(proxy, server)


def test_a_hard_time_limit_holds_in_an_outage(settings_and_outage, project):
    settings, outage = settings_and_outage
    # Both are far beyond the test's patience, so that neither can be what stops the job.
    hold = project.load("matrix", store_timeout=90, worker_lease=90, **settings).TASKS["sync"].hold
    project.worker("-c", 2, "--without-mingle")
    neighbour = hold.delay("neighbour")
    project.wait_for("start", "neighbour")
    overrunning = hold.apply_async(("never",), time_limit=1)
    [start] = project.wait_for("start", "never")

    with outage:
        project.open_gate("neighbour")  # its outcome gives the worker a call to be stuck in
        wait_until(lambda: is_gone(start.pid), 15, "the child to be killed during the outage")

    assert neighbour.get(timeout=30) == "finished"
    with pytest.raises(TimeLimitExceeded):
        overrunning.get(timeout=30)
