"""An app of Celery's own. The `parts` in its settings choose what else it has."""

import json
import os
import signal
import time

from celery import Celery, Task, bootsteps, current_task, signals
from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.log import get_task_logger
from celery.worker import state as worker_state
from celery.worker.control import Panel, inspect_command
from celery.worker.request import Request
from kombu.serialization import register

from tests.support.inside import folder, note, wait_for_gate, wait_for_interrupt

settings = json.loads((folder() / "settings.json").read_text())
url, parts = settings.pop("store"), settings.pop("parts", [])
app = Celery("real", broker=url, backend=url, set_as_current=False)
app.conf.update(settings)
register(
    "backwards", lambda body: json.dumps(body)[::-1], lambda text: json.loads(text[::-1]), "text/backwards"
)


class NotingRequest(Request):
    def on_timeout(self, soft, timeout):
        super().on_timeout(soft, timeout)
        note("on_timeout", self.id, soft=soft, timeout=timeout)

    def on_failure(self, exc_info, send_failed_event=True, return_ok=False):
        super().on_failure(exc_info, send_failed_event, return_ok)
        note("on_failure", self.id, error=exc_info.type.__name__)


class Noting(Task):
    Request = NotingRequest


@app.task(name="add", shared=False)
def add(x, y):
    get_task_logger(__name__).warning("adding %s", x)
    return x + y


@app.task(name="quiet", send_events=False, shared=False)
def quiet():
    pass


@app.task(name="fail", base=Noting, shared=False)
def fail(text):
    raise ValueError(text)


@app.task(name="wait", base=Noting, shared=False)
def wait(gate):
    note("start", gate, redelivered=current_task.request.delivery_info["redelivered"])
    wait_for_gate(gate)
    return gate


@app.task(name="wait_once", acks_late=False, shared=False)
def wait_once(gate):
    note("start", gate)
    wait_for_gate(gate)


@app.task(name="crash", base=Noting, acks_late=True, reject_on_worker_lost=True, shared=False)
def crash():
    note("crash")
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="tidy", base=Noting, soft_time_limit=0.3, shared=False)
def tidy():
    try:
        for _ in range(3_000):
            time.sleep(0.01)
    except SoftTimeLimitExceeded:
        return "tidied"


@app.task(name="stoppable", base=Noting, shared=False)
def stoppable(gate):
    return wait_for_interrupt(SoftTimeLimitExceeded, gate)


@app.task(name="errback", shared=False)
def errback(request, error, traceback):
    note("errback", request.id, error=type(error).__name__)


def _noting(name):
    getattr(signals, name).connect(lambda **_: note("signal", name), weak=False)


if "hooks" in parts:
    for name in signals.__all__:
        if name.startswith(("celeryd_", "worker_", "after_setup")) or name == "task_revoked":
            _noting(name)

    @signals.celeryd_after_setup.connect
    def add_own_queue(sender, instance, **_):
        instance.app.amqp.queues.select_add("own")

    @signals.task_revoked.connect
    def note_revoke(request, terminated, signum, **_):
        note("revoked", request.id, terminated=terminated, signum=signum)

    class Pulse(bootsteps.StartStopStep):
        requires = ("celery.worker.components:Timer",)

        def start(self, worker):
            self.entry = worker.timer.call_repeatedly(0.2, note, ("pulse", worker.hostname))

        def stop(self, worker):
            self.entry.cancel()
            note("signal", "step stopped")

    class Liveness(bootsteps.StartStopStep):
        requires = ("celery.worker.consumer:Connection",)

        def start(self, consumer):
            consumer.timer.call_after(0, note, ("alive", consumer.hostname))

        def shutdown(self, consumer):
            note("signal", "step shut down")

    app.steps["worker"].add(Pulse)
    app.steps["consumer"].add(Liveness)

    @signals.worker_ready.connect
    def note_queues(sender, **_):
        note("served", " ".join(sorted(queue.name for queue in sender.task_consumer.queues)))

    @inspect_command()
    def greet(state, whom):
        return f"{state.hostname} greets {whom}"

    @inspect_command()
    def bar(state, task_id):
        worker_state.revoked.add(task_id)

    @inspect_command()
    def bar_order(state, order):
        worker_state.revoked_stamps["order"] = [order]


if "skipped" in parts:

    class Listener(bootsteps.ConsumerStep):
        pass

    class Resizer(bootsteps.StartStopStep):
        def start(self, worker):
            worker.pool.grow(1)

    app.steps["consumer"].add(Listener)
    app.steps["worker"].add(Resizer)
    app.task(name="batched", Strategy="logging:getLogger", shared=False)(wait_for_gate)
    app.conf.worker_pool = "shop.pools:Special"

    @Panel.register
    def busy(state):
        return len(worker_state.active_requests)

    signals.user_preload_options.connect(lambda **_: None, weak=False)

    @Panel.register
    def prefetch_more(state):
        state.consumer.qos.increment_eventually(1)
