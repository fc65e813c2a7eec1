"""Celery is the judge of result shapes and of the dict form."""

import json

import celery
import pytest
from kombu.utils.json import dumps

import chervil
from chervil.codec import json as our_json

SHAPES = {
    "chain": lambda c, t: t.s(1) | t.s(2) | t.si(3) | t.s(4),
    "group": lambda c, t: c.group(t.s(1), t.s(2)),
    "group of one": lambda c, t: c.group([t.s(1)]),
    "nested groups": lambda c, t: c.group(c.group(t.s(1), t.s(2)), t.s(3)),
    "chain in a group": lambda c, t: c.group(t.s(1) | c.group(t.s(2), t.s(3)), t.s(4)),
    "chord": lambda c, t: c.chord([t.s(1), t.s(2)], t.s(3)),
    "chord of one": lambda c, t: c.group([t.s(1)]) | t.s(2),
    "chord of none": lambda c, t: c.chord([], t.s(1)),
    "chord in a chord": lambda c, t: c.chord([c.chord([t.s(1), t.s(2)], t.s(3)), t.s(4)], t.s(5)),
    "group to group": lambda c, t: c.group(t.s(1), t.s(2)) | c.group(t.s(3), t.s(4)),
    "fan out and in": lambda c, t: t.s(0) | c.group(t.s(1), t.s(2)) | t.s(3),
    "fan out to one": lambda c, t: t.s(0) | c.group([t.s(1)]) | t.s(3),
    "fan out to none": lambda c, t: t.s(0) | c.group([]) | t.s(3),
    "empty group in a chain": lambda c, t: c.chain(t.s(0), c.group([]), t.s(3)),
    "empty group last": lambda c, t: t.s(0) | c.group([]),
    "map": lambda c, t: t.map([1, 2]),
    "starmap": lambda c, t: t.starmap([(1, 2), (3, 4)]),
    "chunks": lambda c, t: t.chunks([(1,), (2,), (3,)], 2),
}


@pytest.fixture
def theirs():
    def listed(*args):
        return list(args)

    with celery.Celery(set_as_current=True, task_always_eager=True, broker="memory://") as app:
        yield app.task(name="tests.apps.canvas.listed", shared=False)(listed)


def test_result_shapes(anywhere, theirs):
    for name, shape in SHAPES.items():
        expected = shape(celery, theirs).apply_async().get()
        assert shape(chervil, anywhere.listed).delay().get(timeout=20) == expected, name
        sent_by_celery = json.loads(dumps(shape(celery, theirs)))
        assert chervil.signature(sent_by_celery).delay().get(timeout=20) == expected, name


@pytest.mark.parametrize("name", ["chain", "group", "chord", "map", "starmap", "chunks"])
def test_the_dict_form(eager, theirs, name):
    ours = json.loads(our_json.dumps(SHAPES[name](chervil, eager.listed)))
    assert ours == json.loads(dumps(SHAPES[name](celery, theirs)))
