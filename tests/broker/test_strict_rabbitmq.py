"""A RabbitMQ with TLS and tight limits. They hold for a whole server, so these tests have their own."""

import ssl
from urllib.parse import urlencode

import pytest

from chervil import exceptions
from chervil.exceptions import MessageRefused, StoreError, StoreUnavailable
from tests.support.brokers import RabbitServer, rabbitmqctl
from tests.support.servers import HOST, free_port, make_certificate
from tests.support.waiting import wait_until

PATIENCE = 30
CONSUMER_TIMEOUT = 4
LARGEST_MESSAGE = 100_000


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    certificate, key = make_certificate(tmp_path_factory.mktemp("tls"))
    tls_port = free_port()
    settings = [
        f"consumer_timeout = {CONSUMER_TIMEOUT * 1_000}",
        f"max_message_size = {LARGEST_MESSAGE}",
        f"listeners.ssl.1 = {HOST}:{tls_port}",
        f"ssl_options.certfile = {certificate}",
        f"ssl_options.keyfile = {key}",
    ]
    with RabbitServer(*settings) as server:
        server.tls_url, server.certificate = f"amqps://guest:guest@{HOST}:{tls_port}//", str(certificate)
        yield server


def test_a_task_that_outlasts_the_consumer_timeout_or_many_heartbeats_runs_once(new_fleet, strict, rabbit):
    fleet = new_fleet()
    # The second renews nothing, so that heartbeats are all that it sends.
    cases = {
        "timeout": {"broker": strict.url, "worker_lease": 1},
        "heartbeats": {"broker": rabbit.url, "worker_lease": 60, "broker_heartbeat": 1},
    }
    workers = [fleet.launch_worker("chervil", "-c", 1, **settings) for settings in cases.values()]
    results = [fleet.producer(**cases[key]).mark.delay(key, CONSUMER_TIMEOUT + 1) for key in cases]
    assert [result.get(timeout=PATIENCE) for result in results] == list(cases)
    assert sorted(fleet.keys("start")) == sorted(cases)
    assert not any("Lost" in worker.log for worker in workers)


def test_tasks_and_commands_travel_over_tls(new_fleet, strict):
    fleet = new_fleet(broker=strict.tls_url, broker_use_ssl={"ca_certs": strict.certificate})
    worker, t = fleet.worker("-n", "w@here"), fleet.producer()
    texts = ["x" * 50_000, *map(str, range(200))]
    assert t.echo.delay_many([(text,) for text in texts]).get(timeout=PATIENCE) == texts
    assert t.app.control.ping(["w@here"], timeout=PATIENCE)
    assert worker.stop() == 0


def test_a_certificate_must_be_trusted_and_name_the_host(new_fleet, strict):
    fleet, trusted = new_fleet(), {"ca_certs": strict.certificate}
    other_name = strict.tls_url.replace(HOST, "localhost")

    def send(url, **options):
        fleet.producer(broker=url, broker_use_ssl=options).add.delay(1, 1)

    for url, options in ((strict.tls_url, {}), (other_name, trusted)):
        with pytest.raises(StoreError, match="not trusted"):
            send(url, **options)
    send(other_name, **trusted, server_hostname=HOST)
    send(other_name, cert_reqs=ssl.CERT_NONE)
    send(f"{strict.tls_url}?{urlencode({'ssl_ca_certs': strict.certificate})}")
    assert fleet.producer(broker=strict.url).app.client.broker.transport.size(fleet.queue) == 3


def test_a_message_that_is_too_large_is_refused_and_its_batch_goes_on(new_fleet, strict):
    fleet = new_fleet(broker=strict.url)
    t = fleet.producer()
    with pytest.raises(MessageRefused, match="larger than"):
        t.mark.delay_many([("x" * LARGEST_MESSAGE,), ("after",)])
    fleet.worker()
    fleet.wait_for("end", "after")


def test_the_messages_around_one_that_is_too_large_are_sent_once(new_fleet, strict):
    fleet = new_fleet(broker=strict.url)
    t, small = fleet.producer(), [("small",)] * 50
    with pytest.raises(MessageRefused, match="larger than"):
        t.mark.delay_many([*small, ("x" * LARGEST_MESSAGE,), *small])
    assert t.app.client.broker.transport.purge(fleet.queue) == 100


def test_a_reply_or_a_step_that_is_too_large_is_answered(new_fleet, strict):
    fleet = new_fleet(broker=strict.url, backend="rpc://")
    t, worker = fleet.producer(), fleet.worker("-c", 1)
    with pytest.raises(exceptions.ResultRefused, match="larger than"):
        t.repeat.delay("x", LARGEST_MESSAGE).get(timeout=PATIENCE)
    with pytest.raises(MessageRefused, match="larger than"):
        (t.repeat.s("x", LARGEST_MESSAGE).set(ignore_result=True) | t.echo.s()).delay().get(timeout=PATIENCE)
    assert "Lost" not in worker.log


def test_a_step_too_large_even_for_a_dead_letter_does_not_stop_its_worker(new_fleet, strict):
    fleet = new_fleet(broker=strict.url)
    t, worker = fleet.producer(), fleet.worker()
    t.repeat.apply_async(("x", LARGEST_MESSAGE), link=t.echo.s())
    wait_until(lambda: t.app.client.broker.transport.size(f"{fleet.queue}.dead"))
    assert t.add.delay(1, 2).get(timeout=PATIENCE) == 3
    assert "Lost" not in worker.log


def test_a_publish_during_a_memory_alarm_raises(new_fleet, strict):
    fleet = new_fleet(broker=strict.url)
    rabbitmqctl(strict, "set_vm_memory_high_watermark", "0")
    try:
        with pytest.raises(StoreUnavailable):
            wait_until(lambda: not fleet.producer(store_timeout=1).add.delay(1, 1))
    finally:
        rabbitmqctl(strict, "set_vm_memory_high_watermark", "0.4")
    fleet.producer().add.delay(1, 1)
