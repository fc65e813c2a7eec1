"""Dramatiq on Redis."""

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from bench.contenders import job

broker = RedisBroker(url=job.URL)
if job.KEEP_RESULTS:
    broker.add_middleware(Results(backend=RedisBackend(url=job.URL), store_results=True))
dramatiq.set_broker(broker)

_threads = job.CONCURRENCY // job.PROCESSES if job.SLEEP else 1
_worker = job.command(f"dramatiq {__name__} --processes {job.PROCESSES} --threads {_threads}")
WORKERS = [["env", "dramatiq_queue_prefetch=500", *_worker]]


@dramatiq.actor
def task(number, text):
    result = job.work(number, text)
    return result if job.KEEP_RESULTS else None  # it logs a warning for each result that it drops


send = task.send


def result(handle):
    return handle.get_result(block=True, timeout=job.PATIENCE * 1000)


def waiting():
    return broker.client.llen(f"{broker.namespace}:{task.queue_name}")
