import itertools
from contextlib import ExitStack, closing

import pytest

from tests.support.servers import RedisServer
from tests.support.sites import Site


@pytest.fixture
def new_site(tmp_path):
    numbers = itertools.count()
    with ExitStack() as stack:
        yield lambda *example, **environment: stack.enter_context(
            closing(Site(tmp_path / f"site{next(numbers)}", *example, **environment))
        )


@pytest.fixture
def own_redis():
    """Celery's keys have no prefix."""
    with RedisServer() as server:
        yield server
