"""An app of Celery's own, whose tasks retry. Some have a result backend of their own."""

import json
import os
import signal
import time
from contextvars import ContextVar

from celery import Celery, signals
from celery.exceptions import Reject
from kombu import Producer, serialization
from kombu.exceptions import OperationalError

from tests.support.inside import folder, note

settings = json.loads((folder() / "settings.json").read_text())
url = settings.pop("store")
app = Celery("retries", broker=url, backend=url, set_as_current=False)
app.conf.update(settings)
serialization.register("text", json.dumps, json.loads, "application/x-text", content_encoding="binary")
tenant = ContextVar("tenant", default=None)


def overtaken(task, fails):
    """Its write of RETRY waits a while for the second attempt to end."""
    ended, backend = folder() / f"ended-{task.request.id}", task.backend
    if task.request.retries:
        return 1 / (not fails)
    # For a key-value backend, this comes after its own check for a stored success.
    name = "_set_with_state" if hasattr(backend, "_set_with_state") else "_store_result"

    def write_late(*args, **kwargs):
        delattr(backend, name)
        deadline = time.monotonic() + 0.3
        while not ended.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return getattr(backend, name)(*args, **kwargs)

    setattr(backend, name, write_late)
    raise task.retry(countdown=0)


(folder() / "results").mkdir(exist_ok=True)
for name, address, serializer in [
    ("redis", url, "json"),
    ("redis-pickle", url, "pickle"),
    ("database", f"db+sqlite:///{folder()}/results.db", "pickle"),
    ("filesystem", f"file://{folder()}/results", "json"),
]:
    other = Celery(name, broker=url, backend=address, set_as_current=False)
    other.conf.update(result_serializer=serializer, accept_content=["json", "pickle"])
    app.task(name=name, bind=True, shared=False, lazy=False)(overtaken).backend = other.backend


@signals.task_postrun.connect
def over(task_id, **_):
    (folder() / f"ended-{task_id}").touch()
    tenant.set(None)
    note("over", task_id)


@app.task(name="again", bind=True, shared=False)
def again(task, how, items):
    note("again", how, items=items)
    if task.request.retries:
        return
    items = ["given"]
    with app.connection_for_write(url.rpartition("/")[0]) as connection:
        options = {
            "pickle": {"serializer": "pickle"},
            "text": {"serializer": "text"},
            "compressed": {"compression": "gzip"},
            "own connection": {"connection": connection},
            "no throw": {"throw": False},
        }
        try:
            task.retry((how, items), countdown=0, **options[how])
        finally:
            items.append("added later")


@app.task(name="unsendable", bind=True, shared=False)
def unsendable(task, value=None):
    try:
        task.retry((object(),), countdown=0)
    except Reject as rejection:
        note("unsendable", type(rejection.reason).__name__)


@app.task(name="cut", bind=True, shared=False)
def cut(task):
    """The connection breaks as its first retry is published."""
    note("cut", task.request.id, retries=task.request.retries)
    if task.request.retries:
        return
    if not (folder() / f"ended-{task.request.id}").exists():
        publish = Producer.publish

        def fail_once(*_, **__):
            Producer.publish = publish
            raise OperationalError("cut")

        Producer.publish = fail_once
    raise task.retry(countdown=0)


@app.task(name="hooked", bind=True, shared=False)
def hooked(task):
    """An add-on looks at the context as kombu publishes."""
    if task.request.retries:
        return
    publish = Producer.publish

    def look_once(*args, **options):
        Producer.publish = publish
        note("hooked", tenant.get())
        return publish(*args, **options)

    Producer.publish = look_once
    tenant.set("acme")
    raise task.retry(countdown=0)


@app.task(name="elsewhere", bind=True, shared=False)
def elsewhere(task, prefix, is_pooled):
    own = app.connection_for_write(transport_options={"global_keyprefix": prefix})
    with own.Pool(1).acquire() if is_pooled else own as connection:
        raise task.retry(countdown=0, connection=connection)


@app.task(name="refused", bind=True, shared=False)
def refused(task, how):
    options = {"headers": {"unwritable": object()}}
    raise task.retry(countdown=0, **options) if how == "retry" else task.replace(task.s(how).set(**options))


@app.task(
    name="lost", bind=True, acks_late=False, retry_on_worker_lost=True, default_retry_delay=0, shared=False
)
def lost(task):
    if not task.request.retries:
        os.kill(os.getpid(), signal.SIGKILL)
    note("lost", task.request.id, state=task.backend.get_state(task.request.id))


@app.task(name="errback", shared=False)
def errback(request, error, traceback):
    note("errback", request.id, error=str(error))
