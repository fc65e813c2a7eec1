"""Values and settings that the codec's tests share."""

from datetime import UTC, timedelta, timezone

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

COMPRESSIONS = ["gzip", "bzip2", "lzma", "brotli", "zstd"]
SERIALIZERS = ["json", "msgpack", "yaml", "bson", "protobuf", "pickle"]
KEY, OTHER_KEY = b"k" * 32, b"o" * 32

zones = st.sampled_from([None, UTC, timezone(timedelta(hours=-3, minutes=-30))])
plain_scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
scalars = st.one_of(
    plain_scalars,
    st.floats(),
    st.integers(-(10**40), 10**40),
    st.sampled_from(["\ud800", "a\udfffb", "\\\udc80", '"__type__"', "null"]),
    st.datetimes(timezones=zones).map(lambda moment: moment.replace(fold=0)),
    st.times(timezones=zones).map(lambda moment: moment.replace(fold=0)),
    st.dates(),
    st.decimals(),
    st.uuids(),
    st.binary(),
)


def trees(leaves, keys, tuples=False):
    def branches(children):
        lists = st.lists(children, max_size=4)
        wide = lists.map(lambda items: [0] * 30 + items)
        options = lists | wide | st.dictionaries(keys, children, max_size=4)
        return options | lists.map(tuple) if tuples else options

    return st.recursive(leaves, branches, max_leaves=12)


def nested(depth, core=0, width=0):
    for _ in range(depth):
        core = [core, *[0] * width]
    return core
