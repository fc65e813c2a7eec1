import pytest

from chervil import Chervil


@pytest.fixture
def app(store_url):
    with Chervil("test", store=store_url, worker_lease=1) as app:
        yield app


@pytest.fixture
def queue(app):
    return app.queue("work")


@pytest.fixture
def one_app(sqlite_url):
    """For tests of what no store has a part in."""
    with Chervil("test", store=sqlite_url, worker_lease=1) as app:
        yield app


@pytest.fixture
def served(project, store_url):
    """The app in tests/apps/queues.py, on each store in turn."""
    return project.load("queues", store_url)
