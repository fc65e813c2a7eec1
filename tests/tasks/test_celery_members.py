"""`app.backend`, `app.connection()` and other members of Celery's, where a store has to stand in."""

import json
import socket
from datetime import UTC, datetime

import msgspec
import pytest

from chervil import Celery, Chervil, Signature, group
from chervil.exceptions import ImproperlyConfigured, InvalidOption, OperationalError
from chervil.result import AsyncResult, result_from_tuple


@pytest.fixture
def app(store_url):
    with Chervil("test", store=store_url) as app:
        yield app


def test_results_that_no_job_made(app):
    app.backend.store_result("a", {"done": 1}, "PROGRESS")
    assert (app.AsyncResult("a").state, app.AsyncResult("a").info) == ("PROGRESS", {"done": 1})
    app.backend.mark_as_failure("a", KeyError("k"), "Traceback")
    with pytest.raises(KeyError):
        app.AsyncResult("a").get(timeout=5)
    assert (app.backend.get_traceback("a"), list(app.dead_letters())) == ("Traceback", [])
    app.backend.mark_as_done("a", 5)
    app.backend.mark_as_failure("a", KeyError("late"))
    assert AsyncResult("a", app.backend).get(timeout=5) == app.backend.get_task_meta("a")["result"] == 5
    app.backend.forget("a")
    assert not app.AsyncResult("a").exists()


def test_a_state_given_to_a_job_shows_until_it_has_its_own(app, add):
    result = add.delay(1)
    app.backend.store_result(result.id, None, "SENT")
    assert result.state == "SENT"
    with pytest.raises(InvalidOption, match="only its own run"):
        app.backend.mark_as_done(result.id, 5)
    app.backend.mark_as_revoked(result.id)
    assert (result.state, app.job(result.id).state) == ("REVOKED", "cancelled")


def test_a_queues_depth_is_what_could_start_now(app, add):
    with app.pool.acquire(block=True) as connection:
        add.apply_async((1,), connection=connection)
        add.delay_many([(2,)], connection=connection)
        group(add.s(3)).apply_async(connection=connection)
        add.apply_async((4,), countdown=60)
        channel = connection.ensure_connection(max_retries=0).default_channel
        assert channel.queue_declare("default", passive=True) == ("default", 3, 0)
        assert [channel.client.llen(name) for name in ("default", "default\x06\x163", "other")] == [3, 0, 0]


def test_stamped_jobs_are_revoked_with_no_worker_up(app, add):
    results = [add.s(1).stamp(order=order).delay() for order in (7, [8, 9], 10)] + [add.delay(1)]
    app.control.revoke_by_stamped_headers({"order": [7, 9]})
    assert [each.state for each in results] == ["REVOKED", "REVOKED", "PENDING", "PENDING"]


def test_a_health_check_fails_when_the_server_is_down():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url, pauses = f"redis://127.0.0.1:{closed.getsockname()[1]}", []
        for where in ("store", "broker"):
            with Celery(**{where: url}, store_timeout=0.1) as app, pytest.raises(OperationalError):
                app.connection().ensure_connection(lambda error, pause: pauses.append(pause), 1, 0.01)
    assert pauses == [0.01, 0.01]


def test_another_broker_or_backend_is_refused():
    app = Celery(store="sqlite:///:memory:", set_as_current=False)
    with pytest.raises(InvalidOption, match="url"):
        app.connection("amqp://elsewhere")
    with pytest.raises(InvalidOption, match="backend"):
        AsyncResult("a", backend=object())


def test_an_app_with_only_a_result_backend_sends_nothing(tmp_path):
    with Celery(backend=f"db+sqlite:///{tmp_path}/results.db") as app:
        app.backend.mark_as_done("a", 5)
        assert app.AsyncResult("a").get(timeout=5) == 5
        with pytest.raises(ImproperlyConfigured, match="nowhere to send"):
            app.send_task("add")


def test_a_returned_handle_is_stored_as_its_tuple():
    with Chervil(store="sqlite:///:memory:") as app:
        statuses = app.client.statuses
        for handle in (app.AsyncResult("a"), app.GroupResult("g", [app.AsyncResult("a")])):
            assert (
                result_from_tuple(statuses.open_value("j", statuses.seal_value("j", handle)), app) == handle
            )


def test_a_signature_is_encoded_rightly_or_not_at_all():
    flow = Signature("a", (1,)) | Signature("b")
    flow |= group(Signature("c"))
    assert not Signature.from_dict(json.loads(json.dumps(flow))) != flow  # noqa: SIM202
    assert Signature("a") != Signature("b")
    with pytest.raises(TypeError):
        msgspec.json.encode(flow)


@pytest.mark.parametrize(("kind", "hour"), [(Celery, 12), (Chervil, 3)])
def test_the_zone_of_a_naive_time(kind, hour):
    with kind(store="sqlite:///:memory:", timezone="Asia/Tokyo") as app:
        result = app.send_task("add", eta=datetime(2100, 1, 1, 12))
        assert app.job(result.id).due_at == datetime(2100, 1, 1, hour, tzinfo=UTC)
