"""A message as a broker carries it, and the JSON envelope in which Redis and SQS hold one."""

from __future__ import annotations

from binascii import a2b_base64, b2a_base64
from typing import Any

import msgspec
from uuid_utils import uuid4

from chervil.codec import json
from chervil.exceptions import DecodeError


class _Envelope(msgspec.Struct, rename="kebab", gc=False):
    body: str | list[Any] | dict[str, Any]
    content_type: str | None = None
    content_encoding: str | None = None
    headers: dict[str, Any] | None = None
    properties: dict[str, Any] | None = None


class Message(msgspec.Struct):
    """On AMQP these are the body, the header table and the basic properties."""

    body: bytes
    content_type: str = "application/json"
    content_encoding: str = "utf-8"
    headers: dict[str, Any] = {}
    properties: dict[str, Any] = {}

    def to_envelope(self, exchange: str = "", routing_key: str = "celery") -> bytes:
        """With every property that a Celery worker needs, and a delivery tag of its own."""
        properties = {
            "delivery_mode": 2,
            **self.properties,
            "delivery_info": {"exchange": exchange, "routing_key": routing_key},
            "body_encoding": "base64",
            "delivery_tag": str(uuid4()),
        }
        envelope = {
            "body": b2a_base64(self.body, newline=False).decode(),
            "content-encoding": self.content_encoding,
            "content-type": self.content_type,
            "headers": self.headers,
            "properties": properties,
        }
        return json.dumps(envelope, escape=False)

    @classmethod
    def from_envelope(cls, data: bytes) -> Message:
        """Needs only a body. Nothing inside the body is decoded."""
        try:
            envelope = msgspec.convert(json.loads(data), _Envelope)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise DecodeError(f"The message is not in Celery's envelope: {error}") from error
        properties = envelope.properties or {}
        return cls(
            _read_body(envelope.body, properties.get("body_encoding")),
            envelope.content_type or "application/json",
            envelope.content_encoding or "utf-8",
            envelope.headers or {},
            properties,
        )


def _read_body(body: object, encoding: object) -> bytes:
    if not isinstance(body, str):
        return json.dumps(body, escape=False)
    try:
        return a2b_base64(body, strict_mode=encoding != "base64")
    except ValueError as error:
        if encoding == "base64":
            raise DecodeError(f"The message's body is labelled base64, and is not: {error}") from error
        # Some producers leave the label out. No task's body is both text of its own and base64.
        return body.encode("utf-8", "replace")
