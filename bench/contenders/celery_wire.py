"""Celery's own messages, drained by Celery's workers. `chervil_wire` has the same producer."""

import time

from celery import Celery

from bench.contenders import job

BROKER, BACKEND = job.URL.split()
NAME = "bench.task"

app = Celery("bench", broker=BROKER, backend=BACKEND)
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64)
app.task(name=NAME)(job.work)

_worker = f"celery -A {__name__} worker -l warning --without-gossip --without-mingle --without-heartbeat"
WORKERS = [job.command(f"{_worker} -P solo -n worker{index}") for index in range(job.PROCESSES)]

# With no backend it subscribes to no results, which would cost the workers a message for each.
_producer = Celery("producer", broker=BROKER, set_as_current=False)


def send(number, text):
    return _producer.send_task(NAME, (number, text)).id


def send_many(jobs):
    return [send(*each) for each in jobs]


def result(handle):
    return app.AsyncResult(handle).get(timeout=job.PATIENCE)


def waiting():
    time.sleep(0.1)  # nothing confirms a publish
    with _producer.connection_for_write() as connection:
        queue = _producer.amqp.queues[_producer.conf.task_default_queue]
        return queue(connection.default_channel).queue_declare().message_count
