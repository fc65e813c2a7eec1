"""The contract suite defines a store: every test here holds for each of them."""

import pytest


@pytest.fixture(params=["memory", "redis", "postgres", "pgbouncer"])
def store_kind(request):
    return request.param
