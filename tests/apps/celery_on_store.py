"""An app of Celery's own, whose broker and result backend are a store."""

import json
import os
import signal

from celery import Celery

from tests.support.inside import folder, note, wait_for_gate

settings = json.loads((folder() / "settings.json").read_text())
app = Celery("stored", set_as_current=False)
app.conf.update(
    broker_url=settings.pop("store"),
    broker_transport="chervil.contrib.celery:Transport",
    result_backend="chervil://",
    **settings,
)


@app.task(name="add", shared=False)
def add(x, y):
    note("add", x)
    return x + y


@app.task(name="total", shared=False)
def total(numbers):
    note("total", numbers)
    return sum(numbers)


@app.task(name="fail_until", shared=False)
def fail_until(gate):
    if not (folder() / f"gate-{gate}").exists():
        raise ValueError(gate)
    return gate


@app.task(name="wait", bind=True, shared=False)
def wait(self, gate):
    self.update_state(state="PROGRESS", meta={"gate": gate})
    note("start", gate)
    wait_for_gate(gate)
    return gate


@app.task(name="retry_twice", bind=True, shared=False)
def retry_twice(self, countdown):
    if self.request.retries < 2:
        raise self.retry(exc=KeyError("again"), countdown=countdown)
    return self.request.retries


@app.task(name="become", bind=True, shared=False)
def become(self, signature):
    return self.replace(app.signature(signature))


@app.task(name="crash", shared=False)
def crash():
    note("crash")
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="errback", shared=False)
def errback(request, error, traceback):
    note("errback", request.id, error=type(error).__name__)
