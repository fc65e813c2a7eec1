"""Gathers each mode's observations once in a run, for just the programs that were selected."""

import fcntl
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.oracle.modes import MODES
from tests.support.project import ROOT, WorkerProcess
from tests.support.servers import RedisServer, find_program

WORKER = "-A tests.oracle.app:app worker -c 1 -Q celery,other,third -n oracle@here"
QUIETLY = "--without-mingle --without-gossip --without-heartbeat"


def gather(name, programs, folder):
    mode = MODES[name]
    folder.mkdir(exist_ok=True)
    with RedisServer() as redis, ExitStack() as stack:
        environment = os.environ | {
            "ORACLE_MODE": name,
            "ORACLE_REDIS": redis.url,
            "ORACLE_FOLDER": str(folder),
            "PYTHONHASHSEED": "0",
            "TZ": "UTC",
        }
        if mode.worker:
            command = [sys.executable, "-m", mode.worker, *WORKER.split(), *QUIETLY.split()]
            worker = WorkerProcess(command, folder / "worker.log", environment)
            stack.callback(worker.wait)
            stack.callback(worker.signal, signal.SIGKILL)
        command = [sys.executable, "-m", "tests.oracle.driver", *programs]
        with (folder / "driver.log").open("w") as log:
            subprocess.run(command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=400)


@pytest.fixture(scope="session")
def observed(request, tmp_path_factory):
    """Gives what a program observed in a mode. The first of xdist's processes to ask gathers for all."""
    find_program("redis-server")
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "oracle"
    folder.mkdir(exist_ok=True)
    wanted = defaultdict(dict)
    for item in request.session.items:
        if "observed" in getattr(item, "fixturenames", ()):
            mode, program = item.callspec.params["mode"], item.callspec.params["program"]
            for name in (mode, *MODES[mode].references):
                wanted[name][program] = None

    with (folder / "lock").open("w") as lock, ThreadPoolExecutor(len(MODES)) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        missing = [name for name in wanted if not (folder / name).exists()]
        list(pool.map(lambda name: gather(name, wanted[name], folder / name), missing))

    paths = {name: folder / name / "observations.json" for name in wanted}
    gathered = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}

    def observed(mode, program):
        if mode not in gathered:
            log = (folder / mode / "driver.log").read_text()[-2000:]
            raise RuntimeError(f"The programs did not finish; see {folder / mode}.\n{log}")
        return gathered[mode][program]

    return observed
