"""`--quick` finds its tests by what they do, and tests that share a set-up stay in one process."""

import os
import re
import subprocess
import sys

from tests.support.project import ROOT

SUITE = """
import pytest
from tests.support.servers import RedisServer

@pytest.fixture(scope="module", params=["a", "b"])
def shared(request):
    with open("set-ups", "a") as file:
        file.write(request.param)

@pytest.mark.parametrize("number", range(6))
def test_sharing(shared, number): ...

def test_server():
    RedisServer()

@pytest.mark.timeout(999)
def test_long(): ...
"""


def run(folder, *flags):
    (folder / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.support.selection", "-o", "timeout=120"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*command, *flags], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_quick_leaves_out_servers_and_long_tests(tmp_path):
    assert "12 passed, 1 skipped, 1 deselected" in run(tmp_path, "--quick")


def test_a_shared_fixture_is_set_up_once_and_a_long_test_is_first_in_its_process(tmp_path):
    output = run(tmp_path, "-n2", "--dist=loadgroup", "--no-loadscope-reorder", "-k", "not server")
    assert sorted((tmp_path / "set-ups").read_text()) == ["a", "b"]
    [runner] = re.findall(r"\[(gw\d)\].*test_long", output)
    assert re.findall(rf"\[{runner}\].*::(\w+)", output)[0] == "test_long"
