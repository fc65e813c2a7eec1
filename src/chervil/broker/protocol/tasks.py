"""A task's message: where each field goes in Celery's two protocols, and how the body is encoded."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from uuid_utils import uuid7

from chervil.broker.protocol.message import Message, Policy
from chervil.codec import Cipher, Context, Keys, Signer, compress, decompress, find_serializer
from chervil.exceptions import DecodeError, InvalidOption, UnknownEncoding
from chervil.utils.redaction import ShortRepr, brief, quoted

Signature = dict[str, Any]  # as Celery writes one: task, args, kwargs, options, subtask_type, immutable

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)] | None
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None
SIGNATURE_HEADER, ENCRYPTION_HEADER = "chervil_signature", "chervil_encryption"
OWN_PREFIX = "chervil_"  # of headers that describe one delivery, and that a retry does not carry on
STAMP_HEADERS = frozenset({"stamped_headers", "stamps", "replaced_task_nesting"})  # empty unless used
_STANDARD_PROPERTIES = frozenset(
    {"correlation_id", "reply_to", "priority", "expiration"}
    | {"delivery_mode", "delivery_info", "delivery_tag", "body_encoding"}
)
_PROTOCOLS = {1: 1, 2: 2, 5: 2}  # Celery 5 speaks protocol 2, and some libraries name it after that
_SHORT_BODY = 512
_REPR_LENGTH = 1_024
_short_repr = ShortRepr().repr


class TaskMessage(msgspec.Struct):
    """One call of a task, as Celery's protocol carries it. `TaskFormat` reads and writes it.

        TaskMessage("tasks.add", args=[1, 2], time_limit=30)

    The call is `task`, `args`, `kwargs` and `id`, which is made if you give none. `eta` and `expires` are
    datetimes, in UTC if naive. `root_id`, `parent_id`, `group_id` and `group_index` place it in a workflow.
    `callbacks`, `errbacks`, `chain` and `chord` are signatures as dicts, and `chain` has its last step first.
    `headers` and `properties` are the sender's own. `retries`, `priority`, `time_limit`, `soft_time_limit`,
    `ignore_result`, `shadow`, `origin` and `reply_to` are as in Celery.
    """

    task: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    id: str = msgspec.field(default_factory=lambda: str(uuid7()))
    retries: int = 0
    eta: datetime | None = None
    expires: datetime | None = None
    time_limit: float | None = None
    soft_time_limit: float | None = None
    root_id: str | None = None
    parent_id: str | None = None
    group_id: str | None = None
    group_index: int | None = None
    shadow: str | None = None
    origin: str | None = None
    ignore_result: bool | None = None
    priority: int | None = None
    reply_to: str | None = None
    headers: dict[str, Any] = {}  # the sender's own, and stamps
    properties: dict[str, Any] = {}  # likewise
    callbacks: list[Signature] | None = None
    errbacks: list[Signature] | None = None
    chain: list[Signature] | None = None  # the later steps, last first
    chord: Signature | None = None  # the body of the chord that this is a member of


class TaskFormat:
    """Builds and parses Celery's task messages. `protocol` is the one to build, and both are parsed.

    With `signing_keys` it signs messages and, unless `verify` is off, parses only signed ones. With
    `encryption_keys` it encrypts their bodies. `policy` sets the limits.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        protocol: int = 2,
        signing_keys: Keys | None = None,
        verify: bool = True,
        encryption_keys: Keys | None = None,
    ) -> None:
        if protocol not in _PROTOCOLS:
            raise InvalidOption(f"Celery's task protocols are 1 and 2, not {quoted(protocol)}.")
        self.policy = policy or Policy()
        self.protocol = _PROTOCOLS[protocol]
        self._signer = None if signing_keys is None else Signer(signing_keys)
        self._verifier = self._signer if verify else None
        self._cipher = None if encryption_keys is None else Cipher(encryption_keys)

    def build(self, task: TaskMessage, serializer: str = "json", compression: str | None = None) -> Message:
        """Encodes a call as a message. Raises `InvalidOption` for a bad name, id or count of retries."""
        if objection := self.policy.objection(task.task, task.id, task.retries):
            raise InvalidOption(objection)
        found = find_serializer(serializer)
        headers, body = lay_out(task, self.protocol)
        data = self.policy.dump(found, body)
        if self.protocol == 2:
            # A short pickle can stand for a value of any length.
            is_short = len(data) <= _SHORT_BODY and found.name != "pickle"
            headers.setdefault("argsrepr", self._shown(tuple(task.args), is_short))
            headers.setdefault("kwargsrepr", self._shown(task.kwargs, is_short))
        message = Message(data, found.content_type, found.content_encoding, headers, properties_of(task))
        if compression:
            message.body, headers["compression"] = compress(data, compression)
        if self._cipher:
            headers[ENCRYPTION_HEADER] = self._cipher.key_id
            _, message.body = self._cipher.encrypt(message.body, _context(message))
        if self._signer:
            key_id, signature = self._signer.sign(message.body, _context(message))
            headers[SIGNATURE_HEADER] = f"{key_id}:{signature.hex()}"
        return message

    def parse(self, message: Message) -> TaskMessage:
        """Decodes a message of either protocol. Its signature and type are checked before it is unpacked."""
        data, headers = message.body, message.headers
        if self._verifier:
            self._verifier.verify(*_signature(message), data, _context(message))
        serializer = self.policy.accept.admit(message.content_type)
        if (key_id := headers.get(ENCRYPTION_HEADER)) is not None:
            if self._cipher is None:
                raise UnknownEncoding(f"The message is encrypted. Give this process the key {key_id!r:.80}.")
            data = self._cipher.decrypt(str(key_id), data, _context(message))
        if compression := headers.get("compression"):
            data = decompress(data, str(compression), self.policy.max_bytes)
        task = read_task(message, self.policy.load(serializer, data))
        if objection := self.policy.objection(task.task, task.id, task.retries):
            raise DecodeError(objection)
        return task

    def _shown(self, value: object, is_short: bool) -> str:
        """Formats arguments for monitors. The header is not encrypted, so with a cipher it shows none."""
        if self._cipher:
            return "(encrypted)"
        text = brief(value, repr if is_short else _short_repr, _REPR_LENGTH)
        return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


class _Fields(msgspec.Struct, gc=False):
    """What protocol 2 has in its headers, and protocol 1 in its body."""

    task: str
    id: str
    retries: _Count = None
    eta: Any = None
    expires: Any = None
    timelimit: tuple[_Seconds, _Seconds] | None = None  # hard, then soft
    root_id: str | None = None
    parent_id: str | None = None
    group: str | None = None
    taskset: str | None = None
    group_index: _Count = None
    shadow: str | None = None
    origin: str | None = None
    ignore_result: bool | None = None


class _Call(msgspec.Struct, gc=False):
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None
    callbacks: list[Signature] | None = None
    errbacks: list[Signature] | None = None
    chain: list[Signature] | None = None
    chord: Signature | None = None


_STANDARD_HEADERS = frozenset(
    {*_Fields.__struct_fields__, "lang", "argsrepr", "kwargsrepr", "compression", "redelivered"}
)
_RESERVED_HEADERS = _STANDARD_HEADERS - {"argsrepr", "kwargsrepr"}  # a sender may hide its arguments


def read_headers(message: Message) -> TaskMessage:
    """Reads a protocol 2 call from its headers alone, so without its arguments and embedded steps."""
    return _described(message.headers, message)


def read_task(message: Message, body: object) -> TaskMessage:
    """Reads a call from a message and its decoded `body`, whose shape tells the protocol."""
    if isinstance(body, dict):
        task = _described(
            body | message.headers if "task" in message.headers else body,
            message,
        )
    elif isinstance(body, list | tuple) and 1 <= len(body) <= 3:
        task = read_headers(message)
        args, kwargs, embed = (*body, None, None)[:3]
        if not isinstance(embed, dict | None):
            raise DecodeError("The third part of the message's body must be a mapping of embedded steps.")
        body = {**(embed or {}), "args": args, "kwargs": kwargs}
    else:
        raise DecodeError("The message's body must be [args, kwargs, embed], or a mapping in protocol 1.")
    call: _Call = _convert(body, _Call)
    task.args, task.kwargs = call.args or [], call.kwargs or {}
    task.callbacks, task.errbacks = call.callbacks, call.errbacks
    task.chain, task.chord = call.chain, call.chord
    return task


def lay_out(task: TaskMessage, protocol: int) -> tuple[dict[str, Any], Any]:
    """The headers, and the body before it is serialized."""
    fields = {
        "task": task.task,
        "id": task.id,
        "eta": task.eta and _aware(task.eta).isoformat(),
        "expires": task.expires and _aware(task.expires).isoformat(),
        "group": task.group_id,
        "group_index": task.group_index,
        "retries": task.retries,
        "timelimit": [task.time_limit, task.soft_time_limit],
    }
    embed = {"callbacks": task.callbacks, "errbacks": task.errbacks, "chord": task.chord}
    custom = {key: value for key, value in task.headers.items() if key not in _RESERVED_HEADERS}
    if protocol == 1:
        call = {"args": task.args, "kwargs": task.kwargs, "utc": True, "taskset": task.group_id}
        return custom, fields | call | embed | {"callbacks": _with_chain(task.callbacks, task.chain)}
    headers = {
        "lang": "py",
        **fields,
        "shadow": task.shadow,
        "root_id": task.root_id or task.id,
        "parent_id": task.parent_id,
        "origin": task.origin,
        "ignore_result": task.ignore_result,
        **custom,
    }
    return headers, (task.args, task.kwargs, embed | {"chain": task.chain})


def properties_of(task: TaskMessage) -> dict[str, Any]:
    properties = task.properties | {"correlation_id": task.id, "reply_to": task.reply_to or ""}
    if task.priority is not None:
        properties["priority"] = task.priority
    return properties


def read_moment(field: str, value: Any) -> datetime | None:
    if not value:
        return None
    try:
        moment = _aware(value if isinstance(value, datetime) else datetime.fromisoformat(value))
        moment.astimezone(UTC)
    except (ValueError, TypeError, OverflowError):
        raise DecodeError(f"The message's {field} is not an ISO 8601 time: {quoted(value)}.") from None
    return moment


def is_past(moment: datetime | None) -> bool:
    return moment is not None and moment.timestamp() <= time.time()


def _described(source: dict[str, Any], message: Message) -> TaskMessage:
    fields: _Fields = _convert(source, _Fields)
    headers, properties = message.headers, message.properties
    priority, reply_to = properties.get("priority"), properties.get("reply_to")
    hard, soft = fields.timelimit or (None, None)
    return TaskMessage(
        fields.task,
        (),
        {},
        fields.id,
        fields.retries or 0,
        read_moment("eta", fields.eta),
        read_moment("expires", fields.expires),
        hard,
        soft,
        fields.root_id,
        fields.parent_id,
        fields.group or fields.taskset,
        fields.group_index,
        fields.shadow,
        fields.origin,
        fields.ignore_result,
        priority if type(priority) is int else None,
        reply_to if reply_to and type(reply_to) is str else None,
        {
            key: headers[key]
            for key in headers.keys() - _STANDARD_HEADERS
            if (headers[key] if key in STAMP_HEADERS else not key.startswith(OWN_PREFIX))
        },
        {key: properties[key] for key in properties.keys() - _STANDARD_PROPERTIES},
    )


def _convert(source: object, kind: type) -> Any:
    try:
        return msgspec.convert(source, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise DecodeError(f"The message is not a task: {error}") from error


def _with_chain(callbacks: list[Signature] | None, chain: list[Signature] | None) -> list[Signature] | None:
    """Protocol 1 has no chains: each step is a callback of the one before."""
    following: list[Signature] = []
    for step in chain or ():
        options = step.get("options", {})
        following = [step | {"options": options | {"link": [*options.get("link", ()), *following]}}]
    return [*(callbacks or ()), *following] or None


def _aware(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _context(message: Message) -> Context:
    """Returns the headers that a signature or cipher binds the body to, so that it cannot be reused."""
    bound = ("task", "id", "group", "group_index", "compression", ENCRYPTION_HEADER)
    return "message", message.content_type, *(repr(message.headers.get(header)) for header in bound)


def _signature(message: Message) -> tuple[str | None, bytes | None]:
    if isinstance(header := message.headers.get(SIGNATURE_HEADER), str):
        key_id, _, digest = header.rpartition(":")
        with suppress(ValueError):
            return key_id, bytes.fromhex(digest)
    return None, None
