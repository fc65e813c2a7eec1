"""A value that holds one part many times is small in memory, and can be endless when written out."""

import tracemalloc
from datetime import date

import pytest

from chervil import Chervil
from chervil.codec import Codec, register, unregister
from chervil.exceptions import PayloadTooLarge
from chervil.protocol import Policy, ResultFormat, ResultMessage, TaskFormat, TaskMessage

LONG = "x" * 10**6


def laughs(width, leaf="ha", depth=40):
    for _ in range(depth):
        leaf = [leaf] * width
    return leaf


class Report:
    def __json__(self):
        return LONG


SHARED = {
    "strings": [LONG] * 3_000,
    "few strings at each level": laughs(15, LONG, 3),
    "bytes": [LONG.encode()] * 3_000,
    "keys": [{LONG: 1}] * 3_000,
    "after a date": [date(2020, 1, 1), [LONG] * 3_000],
    "pairs": laughs(2),
    "tens": laughs(10),
    "wide": laughs(100),
    "tuples": [(0,) * 10**5] * 10**5,
    "dates": laughs(10, date(2020, 1, 1)),
    "long integers": [10**4_000] * 10**6,
}
each_value = pytest.mark.parametrize("name", SHARED)


def assert_refused_in_little_memory(write):
    tracemalloc.start()
    try:
        with pytest.raises(PayloadTooLarge, match="limit of 10,485,760 bytes"):
            write()
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


@each_value
def test_json_refuses_it_unwritten(name):
    assert_refused_in_little_memory(lambda: Codec().seal(((SHARED[name],), {})))


def test_what_an_object_turns_into_counts_too():
    assert_refused_in_little_memory(lambda: Codec().seal([Report()] * 3_000))


@pytest.mark.parametrize("serializer", ["msgpack", "yaml", "bson", "protobuf"])
@pytest.mark.parametrize("name", ["strings", "bytes", "keys", "pairs", "wide"])
def test_other_formats_refuse_it_unwritten(serializer, name):
    assert_refused_in_little_memory(lambda: Codec().seal(SHARED[name], serializer=serializer))


def test_a_registered_format_is_spared_it_and_may_still_write_cycles():
    register("text", repr, None, "text/x-repr")
    try:
        assert_refused_in_little_memory(lambda: Codec().seal(SHARED["strings"], serializer="text"))
        cycle = []
        cycle.append(cycle)
        assert b"[[...]]" in Codec().seal(cycle, serializer="text")
    finally:
        unregister("text")


def test_pickle_keeps_the_sharing_so_it_fits():
    wire = TaskFormat(Policy("pickle"))
    [value] = wire.parse(wire.build(TaskMessage("t", [laughs(2)], {}, "id"), "pickle")).args
    assert value[0] is value[1]


def test_arguments_headers_data_results_and_progress_are_all_refused(sqlite_url):
    value = SHARED["strings"]
    with Chervil("test", store=sqlite_url) as app:
        statuses = app.client.statuses
        for write in (
            lambda: app.send_task("t", [value]),
            lambda: app.send_task("t", headers={"h": value}),
            lambda: app.queue("q").add("j", value),
            lambda: statuses.seal_value("id", value),
            lambda: statuses.seal_meta("id", "PROGRESS", value),
            lambda: statuses.seal_entry("id", "chunk", value),
            lambda: TaskFormat().build(TaskMessage("t", [value], {}, "id")),
            lambda: ResultFormat().encode(ResultMessage("id", "SUCCESS", value)),
        ):
            assert_refused_in_little_memory(write)
        assert app.counts() == {}


@pytest.mark.parametrize("first", [0, date(2020, 1, 1)])
def test_a_value_that_just_fits_is_written_however_it_shares(first):
    value = [first, ["x" * 10**4] * 1_000, laughs(2, 1, 13)]
    codec = Codec(max_bytes=len(Codec().seal(value)))
    assert codec.open(codec.seal(value)) == value
