"""Huey on Redis or SQLite."""

import time

from huey import RedisHuey, SqliteHuey

from bench.contenders import job

_on_sqlite = job.URL.startswith("sqlite:")
if _on_sqlite:
    # fsync=True is synchronous=FULL, as in Chervil.
    huey = SqliteHuey(filename=job.URL.removeprefix("sqlite:///"), fsync=True, results=job.KEEP_RESULTS)
else:
    huey = RedisHuey(url=job.URL, results=job.KEEP_RESULTS, notify_result=job.INTERACTIVE)

# A Huey process idles through each call to Redis, so two share a core. SQLite has one writer at a time.
_processes = 1 if _on_sqlite or job.INTERACTIVE else 2 * job.PROCESSES
_pool = f"-k thread -w {job.CONCURRENCY}" if job.SLEEP else f"-k process -w {_processes}"
WORKERS = [job.command(f"huey_consumer {__name__}.huey {_pool} -q -n -d 0.001 -m 0.001")]


@huey.task()
def task(number, text):
    return job.work(number, text)


send = task
waiting = huey.pending_count


def result(handle):
    if _on_sqlite:  # Huey's own wait would first sleep for 50 ms
        deadline = time.monotonic() + job.PATIENCE
        while not handle.is_ready() and time.monotonic() < deadline:
            time.sleep(job.POLL)
        return handle.get()
    return handle.get(blocking=True, timeout=job.PATIENCE)
