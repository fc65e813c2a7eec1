"""What the test apps in tests/apps use, in whichever process they run."""

import json
import os
import time
from pathlib import Path

import chervil
from chervil.app.request import running_request

FOLDER_VARIABLE = "CHERVIL_TEST_FOLDER"


def folder():
    return Path(os.environ[FOLDER_VARIABLE])


def make_app(**more):
    settings = json.loads((folder() / "settings.json").read_text())
    return getattr(chervil, settings.pop("app_class", "Chervil"))("test", **settings, **more)


def note(event, key=None, **more):
    """Appends to the ledger, so that runs are counted outside the queue."""
    request = running_request()
    line = {"event": event, "key": key, "pid": os.getpid(), "at": time.time(), "id": request and request.id}
    with open(folder() / "ledger", "ab", buffering=0) as ledger:
        ledger.write(json.dumps(line | more).encode() + b"\n")


def is_open(gate):
    return (folder() / f"gate-{gate}").exists()


def wait_for_gate(gate):
    while not is_open(gate):
        time.sleep(0.005)


def wait_for_interrupt(interrupt, gate):
    """Runs until the exception `interrupt` is raised in it, and then returns 1 once the gate is open."""
    try:
        note("start", gate)
        wait_for_gate("never")
    except interrupt:
        note("interrupted", gate)
        wait_for_gate(gate)
        return 1
