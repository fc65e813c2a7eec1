from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from chervil import Chervil

app = Chervil("shop")
sent = []


@app.task
def send_welcome(address):
    sent.append(address)
    remind.apply_async((address,), countdown=timedelta(days=2))


@app.task
def remind(address):
    sent.append(address)


@pytest.fixture
def client():
    return SimpleNamespace(post=lambda path, form: send_welcome.delay(form["email"]))


@pytest.fixture
def outbox():
    return sent


def after(page):
    Path(page.__file__).touch()  # pytest finds the module already imported
    assert pytest.main(["-q", page.__file__]) == pytest.ExitCode.OK
