"""Celery's fixtures. As there, a suite asks for them: `pytest_plugins = ["chervil.contrib.pytest"]`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from chervil.app import Celery, current
from chervil.contrib.testing import InlineWorker, in_memory, start_worker


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "celery(**settings): settings for the celery_app fixture")


@pytest.fixture(scope="session")
def celery_config() -> dict[str, Any]:
    """Override this to configure the test app."""
    return {}


@pytest.fixture(scope="session")
def celery_parameters() -> dict[str, Any]:
    """Override this to give arguments to `Celery()`."""
    return {}


@pytest.fixture(scope="session")
def celery_worker_parameters() -> dict[str, Any]:
    """Override this to give the worker its `queues`."""
    return {}


@pytest.fixture(scope="session")
def celery_includes() -> list[str]:
    """Override this to name modules for the worker to import."""
    return []


@pytest.fixture(scope="session")
def celery_class_tasks() -> list[Any]:
    """Override this to name task classes for the worker to register."""
    return []


@pytest.fixture
def celery_app(request: pytest.FixtureRequest) -> Iterator[Celery]:
    with _test_app(request) as app:
        yield app


@pytest.fixture(scope="session")
def celery_session_app(request: pytest.FixtureRequest) -> Iterator[Celery]:
    with _test_app(request) as app:
        yield app


@pytest.fixture
def celery_worker(request: pytest.FixtureRequest, celery_app: Celery) -> Iterator[InlineWorker]:
    yield from _serve(request, celery_app)


@pytest.fixture(scope="session")
def celery_session_worker(
    request: pytest.FixtureRequest, celery_session_app: Celery
) -> Iterator[InlineWorker]:
    yield from _serve(request, celery_session_app)


@pytest.fixture
def depends_on_current_app(celery_app: Celery) -> None:
    celery_app.set_current()


@contextmanager
def _test_app(request: pytest.FixtureRequest) -> Iterator[Celery]:
    mark, previous = request.node.get_closest_marker("celery"), current._app
    app = Celery("celery.tests", **request.getfixturevalue("celery_parameters"))
    app.conf.update({**request.getfixturevalue("celery_config"), **(mark.kwargs if mark else {})})
    try:
        with in_memory(app):
            yield app
    finally:
        current._app = previous


def _serve(request: pytest.FixtureRequest, app: Celery) -> Iterator[InlineWorker]:
    app.conf.include = [*app.conf.include, *request.getfixturevalue("celery_includes")]
    for task in request.getfixturevalue("celery_class_tasks"):
        app.register_task(task)
    with start_worker(app, **request.getfixturevalue("celery_worker_parameters")) as worker:
        yield worker
