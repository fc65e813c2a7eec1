"""The tasks whose jobs are in the snapshots. Their names and arguments must stay as they are."""

from tests.support.inside import make_app, note

app = make_app()


@app.task(name="add")
def add(x, y):
    note("add", x)
    return x + y


@app.task(name="total")
def total(numbers):
    return sum(numbers)


@app.task(name="measure")
def measure(text):
    return len(text)


@app.task(name="in_turn", concurrency_limit=1)
def in_turn(place):
    note("in_turn", place)


@app.queue("letters").process
def post(job):
    note(job.name, job.data)
    return f"posted {job.data}"
