"""An app whose schedules a test chooses through its settings."""

import os
import time

from chervil.schedules import BaseSchedule
from tests.support.inside import is_open, make_app, note

app = make_app()


@app.task(name="tick")
def tick(key):
    note("tick", key)


class Stuck(BaseSchedule):
    """Keeps its process busy until a gate opens."""

    def is_due(self, last_run_at):
        note("asked")
        while not is_open("asking"):
            sum(range(10**6))
            time.sleep(0.01)
        return True, 300


@app.task(name="echo")
def echo(value):
    return value


@app.on_after_configure.connect
def declare(sender, **_):
    if os.environ.get("STUCK_SCHEDULE"):
        sender.add_periodic_task(Stuck(), tick, ("stuck",), name="stuck")
