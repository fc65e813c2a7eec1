"""A batch handler that can be held up, so that the next batch waits behind it."""

from tests.support.inside import make_app, note, wait_for_gate

app = make_app()
batches = app.queue("batches")


@batches.process(batch_size=2, batch_wait=0.01)
def handle(jobs):
    for job in jobs:
        note("start", job.data)
    wait_for_gate("go")


@app.task
async def arrive():
    note("arrived")
