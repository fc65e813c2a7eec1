"""A worker that knows only the HTTP API. It pulls a job for each free thread, and acknowledges in batches."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

from bench.contenders import job
from bench.site import Site

QUEUE = "/api/queues/default"

_ended = queue.SimpleQueue()
_free_slots = queue.SimpleQueue()


def _take_all(items):
    return [items.get(), *(items.get() for _ in range(items.qsize()))]


def _run(claimed):
    _ended.put({"id": claimed["id"], "token": claimed["token"], "result": job.work(*claimed["data"])})
    _free_slots.put(None)


def _acknowledge():
    site = Site(job.DASHBOARD_PORT, job.TOKEN)
    while True:
        site.call(f"{QUEUE}/ack", {"jobs": _take_all(_ended)})


def _pull():
    site, threads, free = Site(job.DASHBOARD_PORT, job.TOKEN), ThreadPoolExecutor(job.THREADS), job.THREADS
    while True:
        claimed = site.call(f"{QUEUE}/pull", {"limit": free, "wait": job.PATIENCE})["jobs"]
        for each in claimed:
            threads.submit(_run, each)
        free -= len(claimed)
        if not free or not _free_slots.empty():
            free += len(_take_all(_free_slots))


if __name__ == "__main__":
    threading.Thread(target=_acknowledge, daemon=True).start()
    _pull()
