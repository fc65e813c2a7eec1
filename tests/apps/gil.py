"""A program that takes one job from the queue named after its way of working, and then holds the GIL.

It lets go when a byte comes on its standard input.
"""

import asyncio
import ctypes
import gc
import os
import sys
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

from chervil import AsyncWorker, Chervil, Worker
from chervil.store.sql.sqlite.database import SqliteDatabase
from tests.support.inside import make_app, note


def hold_the_gil(job):
    with ExitStack() as stack:
        # A thread that stood still in a write would keep the test itself out of the SQLite file.
        for database in [each for each in gc.get_objects() if type(each) is SqliteDatabase]:
            stack.enter_context(database.lock)
        note("start", job.queue)
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
    return "done"


async def hold_the_gil_on_a_loop(job):
    return hold_the_gil(job)


async def work_on_a_loop(queue):
    async with AsyncWorker(queue, hold_the_gil_on_a_loop):
        await asyncio.Event().wait()


def in_django(app):
    from django.conf import settings

    url = urlsplit(app.conf.store_url)
    database = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password}
    database |= {"ENGINE": "django.db.backends.postgresql", "HOST": url.hostname, "PORT": url.port}
    settings.configure(DATABASES={"default": database})
    return Chervil("test", store=f"django://default?{url.query}", worker_lease=app.conf.worker_lease)


def main(way):
    app = in_django(make_app()) if way == "django" else make_app()
    if way == "async":
        asyncio.run(work_on_a_loop(app.queue(way)))
    elif way in ("pull", "forking"):
        job = app.queue(way).pull(timeout=None)
        if way == "forking" and os.fork() == 0:  # the child has all of its parent's pipes
            os.read(0, 1)
            os._exit(0)
        job.ack(hold_the_gil(job))
    else:
        with Worker(app.queue(way), hold_the_gil):
            threading.Event().wait()


if __name__ == "__main__":
    main(sys.argv[1])
