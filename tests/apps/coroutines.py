"""`async def` tasks, with a sync one to mix in."""

import asyncio
import time

from chervil import signals
from tests.support.inside import is_open, make_app, note

app = make_app()
shared = {}


@signals.worker_process_init.connect
async def connect(**_):
    await asyncio.sleep(0)
    shared["loop"] = asyncio.get_running_loop()


@app.task
async def add(x, y):
    await asyncio.sleep(0)
    return x + y


@app.task(bind=True)
async def wait(self, key, gate):
    note("start", key)
    try:
        while not is_open(gate):
            await asyncio.sleep(0.05)
    finally:
        note("end", key)
    return [self.request.id, shared["loop"] is asyncio.get_running_loop()]


@app.task
async def stubborn(key):
    note("start", key)
    while True:
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            note("ignored", key)


@app.task
async def run_subprocess(key):
    process = await asyncio.create_subprocess_exec("sleep", "60")
    note("start", key, subprocess=process.pid)
    await process.wait()


@app.task(autoretry_for=(OSError,), default_retry_delay=0, bind=True)
async def flaky(self):
    if self.request.retries < 2:
        raise OSError
    return self.request.retries


@app.task
async def fan_out():
    return await (await add.adelay(2, 3)).aget(timeout=20)


@app.task
def block(key, seconds):
    note("start", key)
    time.sleep(seconds)
    note("end", key)
