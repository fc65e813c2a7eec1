"""Chervil, with its default settings."""

from bench.contenders import job
from chervil import Chervil, canvas

app = Chervil("bench", store=job.URL)
CANVAS = canvas

_concurrency = f"-c {job.CONCURRENCY}" if job.SLEEP else ""
WORKERS = [job.command(f"chervil -A {__name__} worker -l warning {_concurrency}")]


@app.task(ignore_result=not job.KEEP_RESULTS)
def task(number: int, text: str) -> int:
    return job.work(number, text)


send = task.delay
send_many = task.delay_many


def result(handle):
    return handle.get(timeout=job.PATIENCE)


def waiting():
    return sum(sum(states.values()) for states in app.counts().values())
