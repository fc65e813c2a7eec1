"""Serializers by name or content type, and the list of those that a reader accepts."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from chervil.codec import json
from chervil.codec.limits import MAX_DEPTH, check_shape
from chervil.exceptions import (
    ChervilError,
    ContentDisallowed,
    DecodeError,
    EncodeError,
    ImproperlyConfigured,
    PayloadTooLarge,
    UnknownEncoding,
)
from chervil.utils.imports import require
from chervil.utils.redaction import brief, quoted

# The most values that the aliases of one YAML document may repeat.
MAX_YAML_REPEATS = 1_000_000

_BINARY = ("binary", "ascii-8bit")
# An application's own format may be far more compact than ours, so its values may seem this much larger.
_CUSTOM_FORMAT_SLACK = 16

PRESETS = {
    "strict": ("json",),
    "safe": ("json", "msgpack"),
    "permissive": ("json", "msgpack", "yaml", "bson", "protobuf"),
}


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


def _with_plain_signatures(value: Any) -> Any:
    """A copy in which each signature is a real dict, which is all that some encoders can read."""
    kind = type(value)
    if kind is dict or (issubclass(kind, dict) and hasattr(kind, "__json__")):
        return {key: _with_plain_signatures(item) for key, item in value.items()}
    return kind(map(_with_plain_signatures, value)) if kind is list or kind is tuple else value


class ResultBase:
    """A handle on a result. A task that returns one stores its `as_tuple()`, as in Celery."""

    def as_tuple(self) -> tuple[Any, ...]:
        raise NotImplementedError


class Serializer(NamedTuple):
    """One format. Its `dumps` and `loads` deal in bytes, and raise only our own errors."""

    name: str
    content_type: str
    content_encoding: str
    encoder: Callable[[Any], bytes | str] | None
    decoder: Callable[[Any], Any] | None

    def dumps(self, value: object, max_bytes: float = math.inf) -> bytes:
        """Refuses a value far past `max_bytes` without writing it. The caller checks the exact size."""
        if self is JSON:
            return json.dumps(value, False, max_bytes)
        if self.encoder is None:
            raise UnknownEncoding(f"The serializer {self.name!r} cannot write. Register it with an encoder.")
        try:
            if self._check(value, max_bytes):  # MessagePack would take a group's length for its keys'
                value = _with_plain_signatures(value)
            try:
                data = self.encoder(value)
            except Exception:  # perhaps on a signature, which is too rare to search every value for
                data = self.encoder(_with_plain_signatures(value))
            if isinstance(data, str):
                return data.encode("utf-8" if self.content_encoding in _BINARY else self.content_encoding)
            return data if type(data) is bytes else memoryview(data).tobytes()
        except ChervilError:
            raise
        except Exception as error:
            raise EncodeError(f"Cannot encode the value as {self.name}: {brief(error)}") from error

    def _check(self, value: object, max_bytes: float) -> bool:
        """Also returns whether one of our own formats may be about to meet a signature."""
        if _STANDARD.get(self.name) is not self:
            try:
                check_shape(value, _CUSTOM_FORMAT_SLACK * max_bytes)
            except PayloadTooLarge:
                check_shape(value, max_bytes)  # for its error, which names the real limit
            except EncodeError:
                pass  # its encoder may be able to write a circular value
        elif self.name != "pickle":  # which writes a shared part only once
            return check_shape(value, max_bytes)
        return False

    def loads(self, data: bytes) -> Any:
        if self.decoder is None:
            raise UnknownEncoding(f"The serializer {self.name!r} cannot read. Register it with a decoder.")
        try:
            takes_bytes = self.content_encoding in _BINARY or self.decoder is json.loads
            return self.decoder(data if takes_bytes else data.decode(self.content_encoding))
        except ChervilError:
            raise
        except Exception as error:
            raise DecodeError(f"The payload is not readable as {self.name}: {brief(error)}") from error


# Celery would not understand the escape for a dict that looks like a tag. `Codec` writes it.
JSON = Serializer("json", "application/json", "utf-8", lambda value: json.dumps(value, False), json.loads)

_STANDARD = {
    key: serializer
    for serializer in (
        JSON,
        Serializer("msgpack", "application/x-msgpack", "binary", dump_msgpack, load_msgpack),
        Serializer("yaml", "application/x-yaml", "utf-8", dump_yaml, load_yaml),
        Serializer("bson", "application/bson", "binary", dump_bson, load_bson),
        Serializer("protobuf", "application/x-protobuf", "binary", dump_protobuf, load_protobuf),
        Serializer("pickle", "application/x-python-serialize", "binary", dump_pickle, load_pickle),
    )
    for key in (serializer.name, serializer.content_type)
}
PICKLE_NAMES = ("pickle", _STANDARD["pickle"].content_type)
_registered: dict[str, Serializer] = {}


def register(
    name: str,
    encoder: Callable[[Any], bytes | str] | None,
    decoder: Callable[[Any], Any] | None,
    content_type: str,
    content_encoding: str = "utf-8",
) -> None:
    """Adds a serializer, like kombu's `register`. The decoder gets text unless the encoding is `binary`."""
    if name == "json" or name in PRESETS:
        raise ImproperlyConfigured(f"The name {name!r} is reserved. Register the serializer under another.")
    _registered.pop(name, None)
    _registered[name] = Serializer(name, content_type, content_encoding, encoder, decoder)


def unregister(name: str) -> None:
    """Remove a serializer that `register` added. Raises `UnknownEncoding` if there is none."""
    if _registered.pop(name, None) is None:
        raise UnknownEncoding(f"No serializer was registered as {name!r}.")


def find_serializer(key: str) -> Serializer:
    """The serializer with this name or content type. The application's own come before the standard ones."""
    if key == "json":
        return JSON
    for serializer in reversed(_registered.values()):
        if key in (serializer.name, serializer.content_type):
            return serializer
    if found := _registered_with_kombu(key) or _STANDARD.get(key):
        return found
    known = ", ".join(dict.fromkeys(each.name for each in (*_STANDARD.values(), *_registered.values())))
    raise UnknownEncoding(
        f"No serializer is known as {quoted(key)}. Use one of {known}, "
        "or add it with chervil.codec.register()."
    )


def _registered_with_kombu(key: str) -> Serializer | None:
    registry = getattr(sys.modules.get("kombu.serialization"), "registry", None)
    if registry is None:
        return None
    name = registry.type_to_name.get(key, key)
    if name == "json" or name not in registry.name_to_type:
        return None
    content_type = registry.name_to_type[name]
    _, content_encoding, encoder = registry._encoders.get(name, (None, "utf-8", None))
    decoder = registry._decoders.get(content_type)
    # Where kombu brings a format itself, ours is the same format with limits.
    if name in _STANDARD and str(getattr(decoder, "__module__", "")).startswith("kombu."):
        return None
    return Serializer(name, content_type, content_encoding, encoder, decoder)


class AllowList:
    """The serializers that a reader trusts, given as names, content types or presets."""

    def __init__(self, accept: str | Iterable[str] = "strict") -> None:
        entries = (accept,) if isinstance(accept, str) else accept
        names = [name for entry in entries for name in PRESETS.get(entry, (entry,))]
        # Other names are left as they are: the application may not have registered them yet.
        self._allowed = {*names, *(_STANDARD[name].content_type for name in names if name in _STANDARD)}

    def __contains__(self, serializer: Serializer) -> bool:
        return serializer.content_type in self._allowed or serializer.name in self._allowed

    def admit(self, content_type: str) -> Serializer:
        """The serializer that may read this content type."""
        serializer = find_serializer(content_type)
        if serializer not in self:
            raise ContentDisallowed(
                f"The payload is {serializer.name} ({serializer.content_type}), so it was left unread. "
                f"If you trust all who can write it, add {serializer.name!r} to accept_content."
            )
        return serializer
