"""An app whose start fails at the step that FAILING names, while the gate "broken" is open."""

import os
import threading

from chervil import signals
from tests.support.inside import is_open, make_app, note

app = make_app()
step = os.environ.get("FAILING", "")


def fail(**_):
    if is_open("broken"):
        note("failed")
        if step == "thread":
            threading.Thread(target=threading.Event().wait).start()
        raise OSError("no database")


async def fail_later(**_):
    fail()


if step == "import":
    fail()
elif step in ("async", "thread"):
    signals.worker_process_init.connect(fail_later if step == "async" else fail)
elif step:
    getattr(signals, step).connect(fail)


@app.task
def work(key):
    note("start", key)
