"""White space around a URL, as a file or a secret leaves it."""

import pytest

from chervil import Celery, Chervil
from chervil.store import open_store


@pytest.mark.parametrize("padding", [" {}", "{} ", "{}\n", "\t{}\r\n"])
def test_a_padded_url_names_the_same_file(tmp_path, monkeypatch, padding):
    url = f"sqlite:///{tmp_path}/jobs.db"
    assert open_store(padding.format(url)).location == url
    monkeypatch.setenv("CHERVIL_STORE_URL", padding.format(url))
    with Chervil("shop") as app:
        assert app.client.store.location == url


@pytest.mark.parametrize("url", ["redis://127.0.0.1/3", "postgresql://127.0.0.1/shop"])
def test_a_padded_url_names_the_same_server(url):
    assert open_store(f" {url}\n").location == open_store(url).location


def test_brokers_and_backends_are_stripped_from_every_source(monkeypatch):
    app = Celery("shop", broker=" amqp://one// ; amqp://two//\n")
    app.config_from_object({"result_backend": "rpc:// "})
    assert (app.conf.broker_url, app.conf.result_backend) == ("amqp://one//;amqp://two//", "rpc://")
    app.conf.broker_url = ["amqp://one// ", " amqp://two//"]
    assert app.conf.broker_url == ["amqp://one//", "amqp://two//"]
    monkeypatch.setenv("CELERY_BROKER_URL", "redis://three/0\n")
    assert app.conf.broker_url == "redis://three/0"
    app.conf.override({"result_backend": " redis://four/1"})
    assert app.conf.result_backend == "redis://four/1"
