"""What the commands say to someone who has just begun."""

import psycopg
import pytest

from chervil import Chervil
from tests.support.servers import HOST, RedisServer


@pytest.fixture
def doctor(chervil):
    def run(url, status=0, **settings):
        with Chervil(__name__, store=url, set_as_current=False, **settings) as app:
            app.task(name="step")(lambda: None)
            return chervil("-A", __name__, "doctor", obj=app, status=status)

    return run


def test_a_store_that_first_use_creates_is_no_problem(doctor, chervil, store_url):
    said = doctor(store_url)
    assert said.count("The first worker or job creates it.") == 1
    assert "Queued calls" not in said
    chervil("--store", store_url, "queues", status=1)  # it is still not there


def test_a_store_that_the_app_may_not_create_is_a_problem(doctor, sqlite_url):
    assert doctor(sqlite_url, 1, store_create=False).count("no Chervil store") == 1


def test_a_mistyped_folder_is_one_problem(doctor, tmp_path):
    assert doctor(f"sqlite:///{tmp_path}/typo/jobs.db", 1).count("typo does not exist") == 1


def test_a_user_who_may_create_no_table_is_a_problem(doctor, postgres_server, new_store_url):
    role = new_store_url("postgres").rpartition("=")[2]
    with psycopg.connect(postgres_server.url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'pw'; ALTER ROLE {role} SET search_path = nowhere")
    url = f"postgresql://{role}:pw@{HOST}:{postgres_server.port}/{postgres_server.database}"
    assert doctor(url, 1).count("none can be created") == 1


def test_a_risky_server_is_a_problem_before_it_has_a_store(doctor):
    with RedisServer("--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru") as server:
        assert "allkeys-lru" in doctor(server.url, 1)


def test_a_step_shows_the_options_that_it_was_given_and_no_bookkeeping(app, chervil):
    flow = app.signature("first") | app.signature("second", time_limit=5)
    result = flow.apply_async(group_key="ada")
    options = chervil("--store", app.conf.store_url, "job", result.id, "--json")["options"]
    assert (options["time_limit"], options["group_key"]) == (5, "ada")
    assert options.keys().isdisjoint({"input", "workflow_key"})
