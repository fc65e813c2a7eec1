"""A copy of an example project, in which a test runs workers and scripts as its user would."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from textwrap import dedent

import psutil

from tests.support.project import ROOT, WorkerProcess

AS_CELERY = (sys.executable, "-m", "chervil.as_celery")
SCRIPTS = ROOT / "tests/frameworks/scripts"


class Site:
    def __init__(self, folder, example=None, **environment):
        self.folder = folder
        if example:
            leftovers = shutil.ignore_patterns("__pycache__", "*.db*", "db.sqlite3*")
            shutil.copytree(ROOT / "examples" / example, folder, ignore=leftovers)
        folder.mkdir(exist_ok=True)
        self.environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"} | environment
        self.launcher = ()
        self._processes = []

    def write(self, name, text):
        (self.folder / name).write_text(dedent(text))

    def run(self, *arguments, check=True):
        """Runs Python with these arguments, to its end."""
        command = [*self.launcher, sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def evaluate(self, code):
        """What the code prints, as JSON."""
        return json.loads(self.run("-c", dedent(code)).stdout)

    def script(self, name, *arguments):
        return json.loads(self.run(SCRIPTS / f"{name}.py", *arguments).stdout)

    def start(self, module, *arguments, ready=" ready."):
        log = self.folder / f"process-{len(self._processes)}.log"
        command = [sys.executable, "-m", module, *arguments]
        self._processes.append(WorkerProcess(command, log, self.environment, self.folder))
        return self._processes[-1].wait_for_log(ready)

    def close(self):
        for process in self._processes:
            family = process.family() if process.is_alive else []
            process.kill()
            for child in family:  # Celery's children outlive their parent
                with suppress(psutil.Error):
                    child.kill()
            print(f"--- process {process.pid}\n{process.log[-5000:]}")
