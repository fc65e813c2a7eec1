"""URLs with several hosts, `connect_timeout`, and the statement for generated ids."""

import socket
import uuid
from contextlib import closing

import pytest

from chervil.exceptions import ImproperlyConfigured
from chervil.store import open_store
from chervil.store.protocol import StoreOptions
from tests.support.servers import HOST
from tests.support.stores import drain, job


@pytest.fixture
def silent_port():
    with socket.create_server((HOST, 0)) as server:
        yield server.getsockname()[1]


@pytest.mark.parametrize(("parameter", "timeout"), [("", 6.0), ("&connect_timeout=2", 3_600.0)])
def test_a_silent_host_is_passed_over(new_store_url, silent_port, parameter, timeout):
    url = new_store_url("postgres").replace(f"@{HOST}:", f"@{HOST}:{silent_port},{HOST}:") + parameter
    with closing(open_store(url, StoreOptions(timeout=timeout))) as store:
        assert store.add([job("a")]) == {}
        assert drain(store) == ["a"]


def test_a_generated_id_that_is_sent_again_is_refused_and_then_rerun(new_store_url):
    job_id = f"019a0000-0000-7000-8000-{uuid.uuid4().hex[:12]}"
    with closing(open_store(new_store_url("postgres"))) as store:
        assert [store.add([job(job_id)]) for _ in range(3)] == [{}, {0: job_id}, {0: job_id}]
        assert drain(store) == [job_id]
        assert store.add([job(job_id)]) == {}
        assert drain(store) == [job_id]


def test_a_connect_timeout_that_is_no_number_is_refused():
    with pytest.raises(ImproperlyConfigured, match="connect_timeout: 'soon'"):
        open_store(f"postgresql://{HOST}/shop?connect_timeout=soon")
