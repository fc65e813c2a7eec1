import subprocess
import sys

import pytest

from tests.support.project import ROOT


@pytest.fixture(scope="session")
def run_chaos():
    def run_chaos(*arguments):
        command = [sys.executable, "-m", "chaos", *map(str, arguments)]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            try:
                output, _ = process.communicate()
            finally:
                process.terminate()  # unlike a kill, this lets it stop its servers and workers
        return process.returncode, output

    return run_chaos
