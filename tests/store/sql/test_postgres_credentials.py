"""A password that changes is asked for at each new connection, in every process."""

import uuid
from contextlib import closing

import psutil
import psycopg
import pytest

from chervil import Chervil, Worker
from chervil.contrib.testing import in_memory
from chervil.exceptions import ImproperlyConfigured, StoreError, StoreUnavailable
from tests.support.servers import HOST, _cheap_verifier
from tests.support.waiting import wait_until


class Role:
    def __init__(self, admin, port, file):
        self.name, self._admin, self._file = f"role_{uuid.uuid4().hex[:12]}", admin, file
        self.url = f"postgresql://{HOST}:{port}/postgres?prefix={self.name}"
        admin.execute(f"CREATE ROLE {self.name} LOGIN SUPERUSER")
        self.rotate()

    def rotate(self):
        """Changes the password, and ends the sessions that used the old one."""
        self.password = f"{uuid.uuid4().hex}/?&='\\"
        self._admin.execute(f"ALTER ROLE {self.name} PASSWORD '{_cheap_verifier(self.password)}'")
        self._file.with_suffix(".new").write_text(f"{self.name} {self.password}")
        self._file.with_suffix(".new").replace(self._file)
        for pid in self.sessions():
            self._admin.execute("SELECT pg_terminate_backend(%s, 10000)", [pid])

    def sessions(self):
        found = self._admin.execute(
            "SELECT pid, client_port FROM pg_stat_activity WHERE usename = %s", [self.name]
        )
        return dict(found.fetchall())

    def login(self):
        return self.name, self.password


@pytest.fixture
def role(postgres_server, tmp_path):
    with psycopg.connect(postgres_server.url, autocommit=True) as admin:
        yield Role(admin, postgres_server.port, tmp_path / "login")


def store_of(url, provider, **settings):
    return closing(Chervil("test", store=url, store_credential_provider=provider, **settings).client.store)


def test_a_password_that_went_stale_on_its_way_is_asked_for_again(role):
    answers = iter(["stale", role.password])
    with store_of(f"{role.url}&user={role.name}", lambda: next(answers)) as store:
        assert store.count() == {}


def test_a_wrong_password_is_refused_at_once_and_not_shown(role):
    with store_of(role.url, lambda: (role.name, "hunter3"), store_timeout=600) as store:
        with pytest.raises(StoreError, match="authentication failed") as raised:
            store.count()
        assert "hunter3" not in str(raised.value)


def test_a_provider_that_fails_is_an_outage_that_names_it(role):
    def provider():
        raise RuntimeError("the connection's profile does not exist")

    with (
        store_of(role.url, provider, store_timeout=0.2) as store,
        pytest.raises(StoreUnavailable, match="store_credential_provider raised RuntimeError"),
    ):
        store.count()


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_worker_its_children_and_commands_outlive_a_change(project, role, start_method):
    tasks = project.load("rotating", role.url, worker_pool_start_method=start_method, worker_lease=30)
    project.worker("-c", 1)
    for _ in range(2):
        assert tasks.app.AsyncResult(tasks.count_down.delay(1).get(timeout=30)).get(timeout=30) == 0
        role.rotate()
    if start_method == "fork":
        assert project.start("queues").wait() == 0


def test_the_process_that_backs_up_renewals_is_sent_each_password(role):
    def is_connected():
        ports = {each.laddr.port for each in backup.net_connections("tcp")}
        return ports & set(role.sessions().values())

    others = set(psutil.Process().children())
    settings = {"store_credential_provider": role.login, "worker_lease": 1}
    with Chervil("test", store=role.url, **settings) as app, Worker(app.queue("work"), print):
        [backup] = set(psutil.Process().children()) - others
        wait_until(is_connected, 30)
        role.rotate()
        wait_until(is_connected, 30)


@pytest.mark.parametrize("place", [{"store": "sqlite:///jobs.db"}, {"broker": "redis://broker.invalid"}])
def test_a_provider_that_nothing_would_ask_is_refused_except_in_a_test(place):
    app = Chervil("test", store_credential_provider=lambda: "token", **place)
    with pytest.raises(ImproperlyConfigured, match="store_credential_provider is for a"):
        _ = app.client
    with in_memory(app):
        assert app.queue("work").add("job", {}).id
