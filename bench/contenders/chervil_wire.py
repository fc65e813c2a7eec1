"""Celery's own messages, drained by a worker of ours with its default settings."""

from bench.contenders import job
from bench.contenders.celery_wire import BACKEND, BROKER, NAME, result, send, send_many, waiting
from chervil import Celery

__all__ = ["result", "send", "send_many", "waiting"]

app = Celery("bench", broker=BROKER, backend=BACKEND)
app.task(name=NAME)(job.work)

WORKERS = [job.command(f"chervil -A {__name__} worker -l warning")]
