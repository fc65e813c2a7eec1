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

_threads = job.THREADS if job.SLEEP else 1
_worker = job.command(f"dramatiq {__name__} --processes {job.PROCESSES} --threads {_threads}")
_prefetch = 100 if job.SLEEP or job.PAYLOAD_BYTES > 10_000 else 1000
_longest_poll_ms = 1 if job.INTERACTIVE else 10 if job.PRODUCTION else 1000
_settings = [f"dramatiq_queue_prefetch={_prefetch}", f"dramatiq_worker_timeout={_longest_poll_ms}"]
WORKERS = [["env", *_settings, *_worker]]


@dramatiq.actor
def task(number, text):
    result = job.work(number, text)
    return result if job.KEEP_RESULTS else None  # it logs a warning for each result that it drops


@dramatiq.actor
def step(text, number):  # a pipeline puts the last result at the end
    return job.work(number, text)


def _send_chain(number, text):
    return dramatiq.pipeline(
        [task.message(number, text), *(step.message(text) for _ in range(job.STEPS - 1))]
    ).run()


send = _send_chain if job.SHAPE == "chains" else task.send


def result(handle):
    return handle.get_result(block=True, timeout=job.PATIENCE * 1000)


def waiting():
    return broker.client.llen(f"{broker.namespace}:{task.queue_name}")
