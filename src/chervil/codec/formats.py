"""The standard formats other than JSON. Each imports its library when it is first used."""

from __future__ import annotations

from typing import Any

from chervil.codec.extras import require
from chervil.codec.limits import MAX_DEPTH
from chervil.exceptions import DecodeError

# The most values that the aliases of one YAML document may repeat.
MAX_YAML_REPEATS = 1_000_000


def dump_msgpack(value: object) -> Any:
    return require("msgpack", "MessagePack", "msgpack").packb(value)


def load_msgpack(data: bytes) -> Any:
    return require("msgpack", "MessagePack", "msgpack").unpackb(data, strict_map_key=False)


def dump_yaml(value: object) -> Any:
    return require("yaml", "YAML", "yaml").safe_dump(value, sort_keys=False)


def load_yaml(text: str) -> Any:
    yaml = require("yaml", "YAML", "yaml")
    _check_yaml_shape(yaml, text)
    return yaml.safe_load(text)


def _check_yaml_shape(yaml: Any, text: str) -> None:
    """Refuse deep nesting, and the few lines of aliases that stand for billions of values."""
    values = repeats = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1
            values += 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise DecodeError("The YAML payload contains itself, or has an alias with no anchor.")
            values += sizes[event.anchor]
            repeats += sizes[event.anchor]
        if len(unclosed) > MAX_DEPTH or repeats > MAX_YAML_REPEATS:
            raise DecodeError(
                f"The YAML payload is nested more than {MAX_DEPTH} levels deep, "
                f"or its aliases repeat more than {MAX_YAML_REPEATS:,} values."
            )


def dump_bson(value: object) -> Any:
    bson, options = _bson()
    # Only a document can stand at the top of BSON.
    return bson.encode({"value": value}, codec_options=options)


def load_bson(data: bytes) -> Any:
    bson, options = _bson()
    return bson.decode(data, options)["value"]


def _bson() -> tuple[Any, Any]:
    bson = require("bson", "BSON", "bson")
    return bson, bson.CodecOptions(tz_aware=True, uuid_representation=bson.UuidRepresentation.STANDARD)


def dump_protobuf(value: object) -> Any:
    return require("chervil.codec.protobuf", "Protobuf", "protobuf").dumps(value)


def load_protobuf(data: bytes) -> Any:
    return require("chervil.codec.protobuf", "Protobuf", "protobuf").loads(data)


def dump_pickle(value: object) -> bytes:
    import pickle

    return pickle.dumps(value, protocol=4)


def load_pickle(data: bytes) -> Any:
    import pickle

    return pickle.loads(data)
