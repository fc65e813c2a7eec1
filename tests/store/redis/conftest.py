from contextlib import ExitStack, closing

import pytest

from chervil.store import open_store
from chervil.store.protocol import StoreOptions
from tests.support.servers import RedisServer


@pytest.fixture
def store_kind():
    return "redis"


@pytest.fixture
def server():
    """A server that this test may break."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def connect():
    """Opens stores, with these `StoreOptions`, and closes them after the test."""
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(closing(open_store(url, StoreOptions(**options))))
