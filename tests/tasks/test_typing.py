"""Type checkers see a task's arguments and its result."""

import re
import subprocess
import sys

import pytest

PROGRAM = """
from typing import assert_type

from chervil import Chervil, Task, shared_task

app = Chervil("typed")

@app.task
def add(x: int, y: int) -> int:
    return x + y

@app.task(bind=True, max_retries=1)
def bound(self: Task, x: int) -> str:
    return str(x)

@shared_task(queue="q")
async def fetch(url: str) -> bytes:
    return url.encode()

@app.task(bind=True)
async def bound_fetch(self: Task, url: str) -> float:
    return len(url)

async def main() -> None:
    assert_type(add(1, 2), int)
    assert_type(add.delay(1, 2).get(), int)
    assert_type(add.delay_many([(1, 2)]).get(), list[int])
    assert_type(bound.delay(1).get(), str)
    assert_type(await fetch("u"), bytes)
    assert_type(await (await fetch.adelay("u")).aget(), bytes)
    assert_type(bound_fetch.delay(url="u").get(), float)
    add.delay("x", 1)  # wrong
    add.delay(1)  # wrong
    bound.delay("x")  # wrong
    await fetch.adelay(1)  # wrong
    bound_fetch.delay(None, "u")  # wrong
"""


@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]])
def test_only_the_wrong_lines_are_errors(tmp_path, checker):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", *checker, "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = {int(line) for line in re.findall(r"program\.py:(\d+):(?:\d+ -)? error", report)}
    assert errors == {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}, (
        report
    )
