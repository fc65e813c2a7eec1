"""Tasks that do to their process what a worker must survive."""

import asyncio
import fcntl
import os
import resource
import subprocess
import sys
import threading
import time
from contextlib import suppress

from tests.support.inside import make_app, note, wait_for_gate

app = make_app()

if most := os.environ.get("MOST_OPEN_FILES"):
    resource.setrlimit(resource.RLIMIT_NOFILE, tuple(map(int, most.split())))

if terminal := os.environ.get("TERMINAL"):
    os.dup2(os.open(terminal, os.O_RDWR), 0)  # the first that a session's leader opens becomes its own


@app.task
def pid():
    return os.getpid()


@app.task
def read_with(command):
    return subprocess.run(command, capture_output=True, check=False).stdout.decode()


@app.task
def leave_a_thread():
    threading.Thread(target=threading.Event().wait, daemon=False).start()
    return os.getpid()


@app.task
def crash_twice_then_leave_a_thread(key):
    note("start", key)
    if app.job(crash_twice_then_leave_a_thread.request.id).losses < 2:
        os._exit(1)
    return leave_a_thread()


@app.task
def fork_and(ending):
    if (fork := os.fork()) == 0:
        return sys.exit(3) if ending == "exit" else "from the fork"
    return os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])


@app.task
def return_through_wide_pipes(size):
    """As on a kernel with 64 KiB pages."""
    for descriptor in range(3, 256):
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 2**20)
    time.sleep(0.2)  # by now the supervisor has stopped looking, and waits to be rung
    return "x" * size


together = asyncio.Barrier(2)
moment = asyncio.Event()


@app.task
async def end_together(blocks):
    """Both wake in one turn of the loop, and the one that blocks it comes second."""
    await together.wait()
    if blocks:
        await asyncio.sleep(0.2)
        asyncio.get_running_loop().call_soon(moment.set)
    await moment.wait()
    if blocks:
        wait_for_gate("unblocked")


@app.task
async def exit_in_a_subtask():
    async def leave():
        sys.exit(3)

    await asyncio.gather(leave())


@app.task
async def stop_the_loop():
    asyncio.get_running_loop().stop()
    await asyncio.sleep(0.01)
    return "went on"
