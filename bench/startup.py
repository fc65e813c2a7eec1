"""How soon a program has its app class, and how soon a new worker has run a job."""

import compileall
import time
from collections.abc import Iterator

from bench.races import MILLISECONDS, Entry, Reading
from bench.roster import ROOT, output

TRIES = 3

_IMPORTS = {"chervil": "from chervil import Chervil", "celery": "from celery import Celery"}
_TIMED = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def importing(entry: Entry) -> Iterator[Reading]:
    _compile_as_pip_would()
    contender = entry.contender
    command = contender.environment.python, "-c", _TIMED.format(_IMPORTS[contender.package])
    yield Reading(1e3 * min(float(output(*command)) for _ in range(TRIES)), MILLISECONDS)


def first_job(entry: Entry) -> Iterator[Reading]:
    """From the worker's command to the end of a job that was waiting."""
    _compile_as_pip_would()
    yield Reading(1e3 * min(_seconds_to_first_job(entry) for _ in range(TRIES)), MILLISECONDS)


def _seconds_to_first_job(entry: Entry) -> float:
    with entry.trial() as trial:
        trial.fill(1)
        started = time.perf_counter()
        trial.start_workers()
        for _, count in trial.watch():
            if count:
                break
        return time.perf_counter() - started


def _compile_as_pip_would() -> None:
    """The peers are installed with their bytecode, and an editable install is not."""
    compileall.compile_dir(ROOT / "src", quiet=1)
