"""An app that notes every signal."""

import os
import signal
import time

from chervil import Task, signals
from chervil.utils.log import get_task_logger
from tests.support.inside import make_app, note, wait_for_gate

app = make_app()


def listen(name, describe=lambda **_: None):
    getattr(signals, name).connect(lambda **named: note(name, describe(**named)))


def on_ready(sender, **_):
    if gate := os.environ.get("READY_GATE"):
        note("stuck")
        wait_for_gate(gate)
    return [sender.hostname, sender.app.main]


def on_publish(headers, **_):
    headers["trace"] = f"try {headers['retries']}"


# Only in workers: receivers would outlive the test in its own process.
if os.environ.get("LISTEN"):
    for name in ("import_modules", "celeryd_after_setup", "worker_init", "worker_before_create_process"):
        listen(name)
    for name in ("worker_process_init", "worker_process_shutdown", "heartbeat_sent", "worker_shutdown"):
        listen(name)
    listen("celeryd_init", lambda sender, conf, **_: conf.update(task_default_queue=sender.partition("@")[0]))
    listen("after_setup_logger", lambda logger, loglevel, **_: [logger.name, loglevel])
    listen("worker_ready", on_ready)
    listen("worker_shutting_down", lambda sender, sig, how, **_: [sender, sig, how])
    listen("task_received", lambda request, **_: request.name)
    listen("task_success", lambda runtime, **_: 0 <= runtime < 60)
    listen("task_failure", lambda exception, args, **_: [type(exception).__name__, args])
    listen("task_revoked", lambda request, terminated, expired, **_: [request.args, terminated, expired])
    listen("task_unknown", lambda name, **_: name)
    listen("task_rejected", lambda exc, **_: type(exc).__name__)
    listen("before_task_publish", on_publish)
    listen("after_task_publish", lambda sender, **_: sender)
if os.environ.get("OWN_LOGGING"):
    listen("setup_logging")


class Watched(Task):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note("on_failure", type(exc).__name__)


@app.task(base=Watched)
def sleep(seconds):
    note("start")
    time.sleep(seconds)


@app.task(base=Watched, acks_late=False)
def crash(key):
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(bind=True)
def trace(self):
    note("trace", [self.request.get("trace"), (self.request.headers or {}).get("trace")])
    if not self.request.retries:
        self.retry(countdown=0, retry=True, routing_key="default")


@app.task(bind=True)
def report(self):
    self.update_state(state="HALF", meta={"done": 1})
    wait_for_gate("seen")
    return "done"


@app.task
def talk():
    print("printed", 1)
    get_task_logger(__name__).warning("logged")


hoard = []


@app.task
def grow(megabytes):
    hoard.append(b"x" * megabytes * 2**20)
    return os.getpid()
