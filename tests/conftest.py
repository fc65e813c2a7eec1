"""Servers and stores for every test. A server starts when a test first needs it."""

import os
import shutil
import signal
import tempfile
import uuid
from contextlib import closing

import pytest

from chervil import Chervil
from chervil.operations import find
from chervil.store import open_store
from tests.support.brokers import SharedRabbit
from tests.support.project import Project
from tests.support.servers import MissingProgram, PgBouncer, PostgresServer, RedisServer

pytest_plugins = ["tests.support.selection"]

_MEMORY = "/dev/shm"
_SERVER_FIXTURES = {"redis": "redis_server", "postgres": "postgres_server", "pgbouncer": "pgbouncer"}


def pytest_configure():
    # A shell's background jobs ignore Ctrl-C and SIGQUIT, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    # No test cuts the power, so a disk's fsyncs would only cost time, and stall whoever holds a lock.
    if "TMPDIR" not in os.environ and _has_room_in_memory():
        os.environ["TMPDIR"] = tempfile.tempdir = _MEMORY
    # A busy machine can spend a search's time on nothing. A test of short pages sets its own.
    find.SEARCH_SECONDS = 60


def _has_room_in_memory():
    return (
        os.access(_MEMORY, os.W_OK)
        and shutil.disk_usage(_MEMORY).free > 8 * 2**30
        and not os.statvfs(_MEMORY).f_flag & os.ST_NOEXEC
    )


@pytest.fixture(scope="session", autouse=True)
def _files_of_a_passing_run_are_deleted(request, tmp_path_factory):
    """They may be in memory. Each of xdist's processes deletes its own."""
    yield
    if not request.session.testsfailed:
        shutil.rmtree(tmp_path_factory.getbasetemp(), ignore_errors=True)


@pytest.fixture
def tmp_path(tmp_path):
    """The reserves beside SQLite's files would add up to many gigabytes in a run."""
    yield tmp_path
    for reserve in tmp_path.glob("*-reserve"):
        if reserve.is_file():
            reserve.unlink(missing_ok=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _skipping_if_not_installed())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _skipping_if_not_installed())


def _skipping_if_not_installed():
    try:
        return (yield)
    except MissingProgram as missing:
        pytest.skip(str(missing))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.config.getoption("quick") else _failing_a_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failing_a_skip_in_ci((yield))


def _failing_a_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped under CI=true. {reason}"
    return report


@pytest.fixture(scope="session")
def redis_server():
    """Shared: a test that stops or reconfigures a server starts its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    # Finished tests leave thousands of tables, which nothing should spend time on.
    with PostgresServer(autovacuum_naptime="1h", checkpoint_timeout="1h") as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres_server):
    with PgBouncer(postgres_server) as server:
        yield server


@pytest.fixture(scope="session")
def rabbit(tmp_path_factory):
    """RabbitMQ is slow to start, so all of a run's processes share one."""
    own = tmp_path_factory.getbasetemp()
    with SharedRabbit(own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) as rabbit:
        yield rabbit


@pytest.fixture
def new_store_url(request, tmp_path):
    """Makes the URL of a fresh store: of a `store_kind`, or "memory" or "pgbouncer"."""

    def new_store_url(kind):
        name = f"test_{uuid.uuid4().hex[:12]}"
        if kind == "memory":
            return "sqlite:///:memory:"
        if kind == "sqlite":
            return f"sqlite:///{tmp_path / name}.db"
        return f"{request.getfixturevalue(_SERVER_FIXTURES[kind]).url}?prefix={name}"

    return new_store_url


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def store_kind(request):
    return request.param


@pytest.fixture
def store_url(store_kind, new_store_url):
    return new_store_url(store_kind)


@pytest.fixture
def store(store_url):
    with closing(open_store(store_url)) as store:
        yield store


@pytest.fixture
def app(request, new_store_url):
    """On SQLite, unless the test also takes `store_kind`."""
    kind = request.getfixturevalue("store_kind") if "store_kind" in request.fixturenames else "sqlite"
    with Chervil("test", store=new_store_url(kind)) as app:
        yield app


@pytest.fixture
def project(tmp_path, monkeypatch):
    with closing(Project(tmp_path, monkeypatch)) as project:
        yield project


@pytest.fixture
def core(project, store_url):
    """The app in tests/apps/core.py, on each store in turn."""
    return project.load("core", store_url)


@pytest.fixture
def sqlite_url(new_store_url):
    """For tests of what no store has a part in."""
    return new_store_url("sqlite")
