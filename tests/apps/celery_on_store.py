"""An app of Celery's own, whose broker and result backend are a store, unless its settings say otherwise."""

import json
import os
import signal

from celery import Celery, Task, signals
from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import OperationalError
from redis import Redis

from tests.support.inside import folder, note, wait_for_gate, wait_for_interrupt

settings = json.loads((folder() / "settings.json").read_text())
app = Celery("stored", set_as_current=False)
app.conf.update(
    broker_url=settings.pop("store"),
    store_url=settings.pop("new_store", None),
    broker_transport="chervil.contrib.celery:Transport",
    result_backend="chervil://",
)
app.conf.update(settings)


def is_first(name):
    """True only once, in whichever process."""
    marker = folder() / f"seen-{name}"
    was_seen = marker.exists()
    marker.touch()
    return not was_seen


def die_once(name):
    if is_first(name):
        note("died", name)
        os.kill(os.getpid(), signal.SIGKILL)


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


@app.task(name="stoppable", shared=False)
def stoppable(gate):
    return wait_for_interrupt(SoftTimeLimitExceeded, gate)


@app.task(name="retry_twice", bind=True, shared=False)
def retry_twice(self, countdown):
    if self.request.retries < 2:
        raise self.retry(exc=KeyError("again"), countdown=countdown)
    return self.request.retries


@app.task(name="never_works", bind=True, max_retries=1, shared=False)
def never_works(self):
    note("attempt", self.request.id, retries=self.request.retries)
    raise self.retry(countdown=0)


@app.task(name="become", bind=True, shared=False)
def become(self, signature):
    return self.replace(app.signature(signature))


@app.task(name="crash", shared=False)
def crash():
    note("crash")
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="fail_then_wait", shared=False)
def fail_then_wait(gate):
    if is_first(gate):
        raise ValueError(gate)
    wait_for_gate(gate)
    return gate


@app.task(name="watched", shared=False)
def watched():
    pass


@app.task(name="die_after", shared=False)
def die_after():
    """Its process dies once it has reported to its chord, and the next one reports another value."""
    return os.getpid()


@signals.task_postrun.connect(sender=app.tasks["watched"])
@signals.task_postrun.connect(sender=app.tasks["die_after"])
def after(task_id, task, **_):
    note("postrun", task_id, state=app.AsyncResult(task_id).state)
    if task.name == "die_after":
        die_once(task.name)


class FatalToSend(Task):
    def apply_async(self, *args, **kwargs):
        die_once(self.name)
        return super().apply_async(*args, **kwargs)


@app.task(name="fatal_total", base=FatalToSend, shared=False)
def fatal_total(numbers):
    return sum(numbers)


class CutOnce(Task):
    """The connection breaks the first time that another task sends it."""

    def apply_async(self, *args, **kwargs):
        if kwargs.get("parent_id") and is_first(f"{self.name}-{kwargs['root_id']}"):
            raise OperationalError("cut")
        return super().apply_async(*args, **kwargs)


@app.task(name="cut_once", base=CutOnce, shared=False)
def cut_once(value):
    return value


class CutBody(Task):
    def apply_async(self, *args, **kwargs):
        if is_first(self.name):
            raise ConnectionError("cut")
        return super().apply_async(*args, **kwargs)


@app.task(name="cut_total", base=CutBody, shared=False)
def cut_total(numbers):
    note("cut_total")
    return sum(numbers)


@app.task(name="cut_retry", base=CutOnce, bind=True, shared=False)
def cut_retry(self):
    if not self.request.retries:
        raise self.retry(countdown=0, parent_id=self.request.id)
    return "retried"


@app.task(name="cut_backend", acks_late=False, shared=False)
def cut_backend():
    """Celery's next call to its backend meets a closed connection."""
    client = app.backend.client
    with Redis.from_url(app.conf.result_backend) as other:
        other.client_kill_filter(client.client_id())
    return "kept"


@app.task(name="own_outage", shared=False)
def own_outage():
    note("own_outage")
    raise ConnectionError("its own")


@app.task(name="send_to", shared=False)
def send_to(queue):
    try:
        add.apply_async((1, 1), queue=queue, declare=[], retry=False)
        note("sent", None)
    except Exception as error:
        note("sent", type(error.__cause__ or error).__name__)


@app.task(name="errback", shared=False)
def errback(request, error, traceback):
    note("errback", request.id, error=type(error).__name__)
