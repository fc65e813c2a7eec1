"""Huey on Redis or SQLite."""

import time

from huey import RedisHuey, SqliteHuey

from bench.contenders import job

_on_sqlite = job.URL.startswith("sqlite:")
if _on_sqlite:
    # fsync=True is synchronous=FULL, as in Chervil.
    _path = job.URL.removeprefix("sqlite:///")
    huey = SqliteHuey(filename=_path, fsync=True, timeout=job.PATIENCE, results=job.KEEP_RESULTS)
else:
    huey = RedisHuey(url=job.URL, results=job.KEEP_RESULTS, notify_result=job.INTERACTIVE)

# A Huey process idles through each call to Redis, so two share a core. SQLite has one writer at a time.
_processes = 1 if _on_sqlite or job.INTERACTIVE else 2 * job.PROCESSES
_pool = f"-k thread -w {job.CONCURRENCY}" if job.SLEEP else f"-k process -w {_processes}"
WORKERS = [job.command(f"huey_consumer {__name__}.huey {_pool} -q -n -d 0.001 -m 0.001")]
if job.PRODUCTION:  # between them, so many threads poll more often than once a millisecond
    _pool = f"-k thread -w {job.THREADS} -d 0.05 -m 0.05"
    WORKERS = [job.command(f"huey_consumer {__name__}.huey {_pool} -q -n")] * job.PROCESSES


@huey.task()
def task(number, text):
    return job.work(number, text)


@huey.task()
def step(text, number):  # a pipeline puts the last result at the end
    return job.work(number, text)


def _send_chain(number, text):
    pipeline = task.s(number, text)
    for _ in range(job.STEPS - 1):
        pipeline = pipeline.then(step, text)
    return huey.enqueue(pipeline)


send = _send_chain if job.SHAPE == "chains" else task
waiting = huey.pending_count


def result(handle):
    if _on_sqlite:  # Huey's own wait would first sleep for 50 ms
        deadline = time.monotonic() + job.PATIENCE
        while not handle.is_ready() and time.monotonic() < deadline:
            time.sleep(job.POLL)
        return handle.get()
    return handle.get(blocking=True, timeout=job.PATIENCE)
