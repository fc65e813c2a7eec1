"""A type checker tells the blocking flavour from the awaited one."""

import re
import subprocess
import sys

import pytest

PROGRAM = """
from typing import assert_type

from chervil import Chervil, Job
from chervil.queues import AsyncHeldJob, AsyncJob, Event, HeldJob

app = Chervil("typed")
blocking, awaited = app.queue("q"), app.async_queue("q")

async def main() -> None:
    assert_type(blocking.add("a", 1, priority=2), Job)
    assert_type(blocking.pull(timeout=1), HeldJob | None)
    assert_type(next(blocking.add("a").stream()), Event)
    assert_type(await awaited.add("a"), AsyncJob)
    assert_type(await awaited.count(), int)
    assert_type(await awaited.pull_batch(2), list[AsyncHeldJob])
    async for event in awaited.events():
        assert_type(event, Event)
    blocking.add("a", prioirty=2)  # wrong
    await awaited.add("a", delay="soon")  # wrong
    await blocking.count()  # wrong
"""


@pytest.mark.timeout(300)
def test_only_the_wrong_lines_are_errors(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    wrong = [number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line]
    assert list(map(int, re.findall(r"program\.py:(\d+): error", report))) == wrong, report
