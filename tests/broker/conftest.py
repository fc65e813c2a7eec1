"""Brokers for these tests."""

from contextlib import closing

import pytest

from tests.support.fleet import Fleet


@pytest.fixture(scope="module", params=["redis", "amqp"])
def server(request, redis_server):
    return redis_server if request.param == "redis" else request.getfixturevalue("rabbit")


@pytest.fixture
def new_fleet(tmp_path, monkeypatch, redis_server):
    """Makes the test's one fleet. Its broker and its backend are Redis, unless they are given."""
    fleets = []

    def new_fleet(**settings):
        fleets.append(
            Fleet(
                tmp_path, monkeypatch, **{"broker": redis_server.url, "backend": redis_server.url} | settings
            )
        )
        return fleets[0]

    yield new_fleet
    for each in fleets:
        each.close()


@pytest.fixture
def fleet(new_fleet, server):
    """On each broker in turn."""
    return new_fleet(broker=server.url)


@pytest.fixture(scope="module")
def module_fleet(server, redis_server, tmp_path_factory):
    """For workers that a module's tests share."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        folder = tmp_path_factory.mktemp("fleet")
        with closing(Fleet(folder, monkeypatch, broker=server.url, backend=redis_server.url)) as fleet:
            yield fleet


@pytest.fixture(scope="module")
def standing_fleet(module_fleet):
    """Our workers on one queue, Celery's on another, and both on a third."""
    fleet = module_fleet
    fleet.queues = {name: f"{fleet.queue}-{name}" for name in ("chervil", "celery", "mixed")}
    for library in ("chervil", "celery"):
        for served in (library, "mixed"):
            fleet.launch_worker(library, task_default_queue=fleet.queues[served])
    for worker in fleet.workers:
        worker.wait_for_log(" ready.")
    return fleet
