"""An app whose name, limits and handler come from the environment, so that each worker can differ."""

import json
import os

from tests.support.inside import make_app, note, wait_for_gate

CODE = json.loads(os.environ.get("CODE", "{}"))

app = make_app()
app.main = CODE.get("app", "shop")


@app.task(name=CODE.get("task", "jobs.process"), **CODE.get("limits", {}))
def process(key):
    note("start", key)
    wait_for_gate("end")
    return app.main


if "handles" in CODE:
    app.queue(CODE["handles"]).process(lambda job: app.main)
