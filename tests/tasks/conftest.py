import pytest

from chervil import Chervil


@pytest.fixture
def app():
    with Chervil("test", store="sqlite:///:memory:") as app:
        yield app


@pytest.fixture
def add(app):
    @app.task(name="shop.add")
    def add(x, y=0):
        return x + y

    return add
