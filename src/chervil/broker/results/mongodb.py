"""Results in Celery's MongoDB collections."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import bson
import pymongo
from bson.errors import BSONError
from msgspec.structs import asdict
from pymongo.errors import BulkWriteError, OperationFailure, PyMongoError

from chervil.broker.protocol.results import EXTENDED_FIELDS
from chervil.broker.results import (
    BackendConfig,
    EncodedResult,
    Row,
    RowBackend,
    Tree,
    as_bytes,
    as_stored,
    pack,
    unpack,
)
from chervil.client.backend import store_options
from chervil.codec.limits import check_shape
from chervil.exceptions import ImproperlyConfigured
from chervil.utils.redaction import redact_url

_DUPLICATE_KEY = 11_000
# A bad value, too deep a one, a bad field name, a validator's refusal, and too large a document or key.
_REFUSING_CODES = frozenset({2, 15, 52, 55, 121, 10_334, 17_280, 17_419, 17_420})
_LARGEST_FIELD = 2 * 2**20  # so that `args` and `kwargs` leave a result its room in a document's 16 MiB
_BSON: bson.CodecOptions[dict[str, Any]] = bson.CodecOptions(
    tz_aware=True, uuid_representation=bson.UuidRepresentation.STANDARD
)
_CELERYS_OWN = frozenset(
    {"host", "port", "mongo_host", "user", "password", "options"}
    | {"database", "taskmeta_collection", "groupmeta_collection"}
)
_URL = re.compile(r"([\w+]+)(?:://([^/]*@)?([^/?]*)(.*))?", re.DOTALL)  # scheme, login, hosts and the rest


class MongoBackend(RowBackend):
    failures = (PyMongoError, BSONError)

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        if self.format.serializer.name == "bson":
            raise ImproperlyConfigured("Results in MongoDB cannot use result_serializer='bson'. Use 'json'.")
        self._settings = config.conf.mongodb_backend_settings or {}
        if not isinstance(self._settings, Mapping):
            raise ImproperlyConfigured("mongodb_backend_settings must be a dict.")
        self._url = _address(config.url, self._settings)
        self.location = redact_url(self._url)
        self._timeout_ms = int(store_options(config.conf).timeout * 1_000)
        self._clients: dict[int, pymongo.MongoClient[dict[str, Any]]] = {}  # by process

    def write(self, results: Sequence[EncodedResult]) -> None:
        unless_done = {"status": {"$ne": "SUCCESS"}}
        writes = [
            pymongo.ReplaceOne({"_id": each.id, **unless_done}, self.document(each.data), upsert=True)
            for each in results
        ]
        is_second_try = False
        with self.translating_errors():
            while writes:
                try:
                    self._tasks.bulk_write(writes)
                    return
                except BulkWriteError as error:
                    # The insert meets the id of a SUCCESS, which the filter misses. Or it meets that of
                    # a state that was inserted at the same moment, and which a second try replaces.
                    first = (error.details["writeErrors"] or [{}])[0]
                    if first.get("code") != _DUPLICATE_KEY:
                        raise
                    is_settled = is_second_try and first["index"] == 0
                    writes, is_second_try = writes[first["index"] + is_settled :], not is_settled

    def read(self, ids: Sequence[str], watch: bool = False) -> list[bytes | None]:
        with self.translating_errors():
            found = {
                each["_id"]: pack(_read_document(each))
                for each in self._tasks.find({"_id": {"$in": list(ids)}})
            }
        return [found.get(each) for each in ids]

    def forget(self, ids: Sequence[str]) -> None:
        with self.translating_errors():
            self._tasks.delete_many({"_id": {"$in": list(ids)}})

    def remove_expired(self) -> None:
        with self.translating_errors():
            for collection in (self._tasks, self._groups) if self.expires else ():
                with suppress(OperationFailure):  # the user may lack the right, or have made another
                    collection.create_index("date_done")
                collection.delete_many({"date_done": {"$lt": self.oldest_kept()}})

    def save_group(self, group_id: str, tree: Tree) -> None:
        ids = as_stored(self.format, self.format.dumps([member[0][0] for member in tree[1]]))
        with self.translating_errors():
            self._groups.replace_one(
                {"_id": group_id}, {"result": ids, "date_done": datetime.now(UTC)}, upsert=True
            )

    def restore_group(self, group_id: str) -> Tree | None:
        with self.translating_errors():
            found = self._groups.find_one({"_id": group_id})
        if found is None:
            return None
        return [group_id, None], [
            [[each, None], None] for each in self.format.loads(as_bytes(found["result"]))
        ]

    def delete_group(self, group_id: str) -> None:
        with self.translating_errors():
            self._groups.delete_one({"_id": group_id})

    def is_refusal(self, error: Exception) -> bool:
        if isinstance(error, BulkWriteError):
            return any(each["code"] in _REFUSING_CODES for each in error.details["writeErrors"])
        return isinstance(error, BSONError) or (
            isinstance(error, OperationFailure) and error.code in _REFUSING_CODES
        )

    def close(self) -> None:
        if (client := self._clients.pop(os.getpid(), None)) is not None:
            client.close()

    @property
    def _tasks(self) -> Any:
        return self._collection("taskmeta")

    @property
    def _groups(self) -> Any:
        return self._collection("groupmeta")

    def _collection(self, kind: str) -> Any:
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = pymongo.MongoClient(**self.client_options())
        client, settings = self._clients[os.getpid()], self._settings
        database = (
            client[settings["database"]] if "database" in settings else client.get_default_database("celery")
        )
        return database[settings.get(f"{kind}_collection", f"celery_{kind}")]

    def client_options(self) -> dict[str, Any]:
        """As in Celery, the settings win over the URL, and any that is not its own is for the driver."""
        settings = self._settings
        # Not `timeoutMS`, which would also end a slow transfer.
        waits = ("serverSelectionTimeoutMS", "connectTimeoutMS", "socketTimeoutMS")
        options: dict[str, Any] = {
            name: self._timeout_ms for name in waits if f"{name.lower()}=" not in self._url.lower()
        }
        options |= settings.get("options", {}) | {
            key: settings[key] for key in settings.keys() - _CELERYS_OWN
        }
        login = {"username": settings.get("user"), "password": settings.get("password")}
        return options | {key: value for key, value in login.items() if value} | {"host": self._url}

    def document(self, encoded: bytes) -> dict[str, Any]:
        row = unpack(encoded)
        fields: dict[str, Any] = asdict(row) | {"result": as_stored(self.format, row.result or b"")}
        # Here a UUID stays binary, which a client takes whatever its `uuidRepresentation`.
        return bson.decode(fields.pop("extra")) | fields

    def _dump_extra(self, extra: dict[str, Any]) -> bytes:
        """As in Celery, these are plain BSON, and a document has all of the extended fields or none."""
        fields = dict.fromkeys(EXTENDED_FIELDS if "name" in extra else ()) | extra
        kept = {key: value if _fits(value) else None for key, value in fields.items() if _is_name(key)}
        return bson.encode(kept, codec_options=_BSON)

    def _load_extra(self, data: bytes) -> dict[str, Any]:
        return bson.decode(data, _BSON)


def _address(url: str, settings: Mapping[str, Any]) -> str:
    """The URL, with the servers that the settings name. Those may be a name, a list, or another URL."""
    if (parts := _URL.fullmatch(url)) is None:
        raise ImproperlyConfigured("The MongoDB URL cannot be read. Write mongodb://host:port/database.")
    scheme, login, hosts, rest = parts.groups("")
    if not hosts or settings.keys() & {"host", "port", "mongo_host"}:
        named = settings.get("mongo_host") or settings.get("host") or "localhost"
        if isinstance(named, str) and "://" in named and (other := _URL.fullmatch(named)):
            return f"{other[1]}://{login or other[2] or ''}{other[3]}{rest if rest.strip('/') else other[4]}"
        port = settings.get("port") or 27_017
        names = [named] if isinstance(named, str) else named
        scheme, hosts = (
            "mongodb",
            ",".join(each if re.search(r":\d+$", each) else f"{each}:{port}" for each in names),
        )
    return f"{scheme}://{login}{hosts}{rest}"


def _is_name(key: str) -> bool:
    """Whether a field can have this name. A stamp's is the sender's choice."""
    return key != "_id" and not key.startswith("$") and key.isprintable()


def _fits(value: object) -> bool:
    """Whether BSON can hold the value and give it back. An argument that it cannot must not fail its task."""
    with suppress(Exception):  # the encoder raises several built-in errors, too
        check_shape(value, _LARGEST_FIELD)
        data = bson.encode({"value": value}, codec_options=_BSON)
        return len(data) <= _LARGEST_FIELD and bool(bson.decode(data, _BSON))
    return False


def _read_document(found: dict[str, Any]) -> Row:
    # Celery leaves `children` null for a task that has not run, such as a revoked one.
    children = found["children"] or []
    kept = (*EXTENDED_FIELDS, "stamped_headers", *(found.get("stamped_headers") or ()))
    extra = bson.encode({key: found[key] for key in found if key in kept}, codec_options=_BSON)
    return Row(
        found["status"], as_bytes(found["result"]), found["traceback"], children, found["date_done"], extra
    )
