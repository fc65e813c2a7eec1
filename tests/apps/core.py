"""Sync tasks that do what the core tests need."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from chervil import Task, signals
from chervil.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from chervil.utils.log import get_task_logger
from tests.support.inside import make_app, note, wait_for_gate

app = make_app()
log = get_task_logger(__name__)


class ShopError(Exception):
    def __init__(self, item, *, code=0):
        super().__init__(f"no {item}", code)


@signals.worker_process_init.connect
def start_up(**_):
    if gate := os.environ.get("START_UP_GATE"):
        note("starting up")
        wait_for_gate(gate)


@app.task
def add(x, y):
    return x + y


@app.task
def echo(value):
    return value


@app.task
def sized(size):
    return os.urandom(size // 2).hex()


@app.task
def length(value):
    return len(value)


@app.task
def talk(text):
    print(text)
    log.warning("logged %s", text)


@app.task
def work(key, seconds=0, gate=None):
    note("start", key)
    time.sleep(seconds)
    if gate:
        wait_for_gate(gate)
    note("end", key)
    return key


@app.task(acks_late=False)
def at_most_once(key, gate=None):
    return work(key, gate=gate)


@app.task(ignore_result=True)
def unencodable_but_ignored(key):
    note("end", key)
    return object()


@app.task
def unencodable():
    return {1, 2}


@app.task
def countdown_from(number):
    yield from range(number, 0, -1)


@app.task
def fail(item="tea"):
    note("start", item)
    raise ShopError(item, code=7)


@app.task
def sometimes_fail(number):
    if number % 2:
        raise ValueError(number)


@app.task
def exit_politely():
    sys.exit(3)


@app.task
def crash(key):
    note("start", key)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task
def hold_the_gil(key, seconds):
    note("start", key)
    ctypes.PyDLL(None).sleep(seconds)
    note("end", key)


@app.task(bind=True, max_retries=2)
def flaky(self, key, failures, countdown=0):
    note("start", key, retries=self.request.retries)
    if self.request.retries < failures:
        raise self.retry(exc=OSError(key), countdown=countdown)
    return self.request.retries


@app.task(bind=True)
def retry_with(self, step):
    if step == "first":
        self.retry(args=["second"], countdown=0, headers={"seen": step}, queue="elsewhere")
    return [step, self.request.headers, self.request.delivery_info["routing_key"]]


@app.task(autoretry_for=(OSError,), retry_backoff=0.1, retry_jitter=False, max_retries=2)
def always_down(key):
    note("start", key)
    raise ConnectionResetError(104, key)


@app.task(bind=True)
def describe(self):
    fields = (
        "id",
        "task",
        "retries",
        "headers",
        "root_id",
        "parent_id",
        "hostname",
        "eta",
        "called_directly",
    )
    return {field: getattr(self.request, field) for field in fields}


@app.task
def send_describe():
    return describe.delay().id


@app.task
def wait_inside():
    return add.delay(1, 1).get()


@app.task(bind=True, track_started=True)
def progress(self):
    wait_for_gate("halfway")
    self.update_state(state="PROGRESS", meta={"done": 1})
    wait_for_gate("done")


@app.task(bind=True)
def give_up(self):
    self.update_state(state="SKIPPED", meta="nothing to do")
    raise Ignore


@app.task
def reject(key, requeue_times):
    note("start", key)
    reject.seen = getattr(reject, "seen", 0) + 1
    raise Reject("not now", requeue=reject.seen <= requeue_times)


@app.task(soft_time_limit=0.2)
def clean_up_at_soft_limit():
    try:
        while True:
            time.sleep(0.01)
    except SoftTimeLimitExceeded:
        return "cleaned up"


@app.task
def run_subprocess(key):
    # In a session of its own, which killing the child's process group would miss.
    process = subprocess.Popen(["sleep", "60"], start_new_session=True)
    note("start", key, subprocess=process.pid)
    process.wait()


@app.task
def use_process_pool():
    with ProcessPoolExecutor(2) as pool:
        return [list(pool.map(abs, [-1, -2])), os.getpid()]


class Noting(Task):
    def __call__(self, *args, **kwargs):
        note("hook", "call")
        return super().__call__(*args, **kwargs)

    def before_start(self, task_id, args, kwargs):
        note("hook", "before_start")

    def on_success(self, retval, task_id, args, kwargs):
        note("hook", f"on_success {retval}")

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        note("hook", f"on_retry {exc!r}")

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note("hook", f"on_failure {einfo.exception!r}")

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        note("hook", f"after_return {status}")
        raise RuntimeError("a hook's mistake must not change the outcome")


@app.task(base=Noting, bind=True)
def hooked(self, divisor):
    if not self.request.retries:
        raise self.retry(exc=KeyError("once"), countdown=0)
    return 6 // divisor


if os.environ.get("IS_NEWER"):

    @app.task(name="brand_new")
    def brand_new():
        note("start", "brand_new")
        return "new"
