"""A value that shares its parts is small in memory, and must never be written out whole for a message."""

import tracemalloc
from collections import OrderedDict
from dataclasses import make_dataclass
from functools import reduce

import pytest

from chervil import Chervil
from chervil.exceptions import InvalidOption
from chervil.utils.redaction import brief, quoted

WIDE = ["x" * 10**6] * 200
DEEP = reduce(lambda inner, _: [inner, inner], range(24), [])


@pytest.fixture
def app(sqlite_url):
    with Chervil("test", store=sqlite_url) as app:
        app.client.store.now()
        tracemalloc.start()
        yield app
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50 * 2**20


@pytest.mark.parametrize(
    "option",
    ["priority", "countdown", "eta", "expires", "queue", "task_id", "group_key", "headers", "time_limit"],
)
def test_an_option_is_refused(app, option):
    with pytest.raises(InvalidOption, match=option):
        app.send_task("task", **{option: WIDE})


def test_a_log_line_is_shortened(app):
    queue = app.queue("work")
    queue.add("job")
    job = queue.pull(timeout=0)
    for line in (WIDE, list(range(1_000))):
        job.log(line)
    job.ack()
    short, whole = (each.data for each in app.job(job.id).logs())
    assert (short[:5], len(short) < 1_000, whole) == ("['xxx", True, str(list(range(1_000))))


def test_any_wrapping_is_seen_through(app):
    for value in (DEEP, OrderedDict(a=WIDE), ValueError(WIDE), make_dataclass("Box", ["item"])(WIDE)):
        assert 0 < len(brief(value)) <= 200
    assert quoted({"b": 1, "a": [2]}) == "{'b': 1, 'a': [2]}"
