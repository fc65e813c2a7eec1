"""Tasks that do to their process what a worker must survive."""

import asyncio
import os
import resource
import subprocess
import sys
import threading

from tests.support.inside import make_app, note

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
async def exit_in_a_subtask():
    async def leave():
        sys.exit(3)

    await asyncio.gather(leave())


@app.task
async def stop_the_loop():
    asyncio.get_running_loop().stop()
    await asyncio.sleep(0.01)
    return "went on"
