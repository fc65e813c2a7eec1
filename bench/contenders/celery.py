"""Celery on Redis."""

from celery import Celery, canvas
from redis import Redis

from bench.contenders import job

app = Celery("bench", broker=job.URL, backend=job.URL if job.KEEP_RESULTS else None)
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64, broker_pool_limit=max(10, job.PRODUCERS))

CANVAS = canvas

_worker = f"celery -A {__name__} worker -l warning --without-gossip --without-mingle --without-heartbeat"
_pool = f"-P threads -c {job.THREADS}" if job.SLEEP else "-P solo"
WORKERS = [job.command(f"{_worker} {_pool} -n worker{index}") for index in range(job.PROCESSES)]
if job.UNTUNED:
    WORKERS = [job.command(f"celery -A {__name__} worker")]


@app.task(ignore_result=not job.KEEP_RESULTS)
def task(number, text):
    if job.SHAPE == "progress":
        for step in range(job.REPORTS):
            task.update_state(state="PROGRESS", meta=step)
    return job.work(number, text)


def send(number, text):
    if job.SHAPE == "chains":
        return canvas.chain(task.s(number, text), *(task.s(text) for _ in range(job.STEPS - 1))).delay().id
    handle = task.delay(number, text)
    # A live handle holds a subscription, which would cost the workers a message for each result.
    return handle if job.INTERACTIVE else handle.id


def result(handle):
    return (handle if job.INTERACTIVE else app.AsyncResult(handle)).get(timeout=job.PATIENCE)


def waiting():
    return Redis.from_url(job.URL).llen(app.conf.task_default_queue)
