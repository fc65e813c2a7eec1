"""Tasks to messages and back: serialized, compressed, encrypted and signed, in that order."""

from __future__ import annotations

from contextlib import suppress

from chervil.codec import Cipher, Context, Keys, Signer, compress, decompress, find_serializer
from chervil.codec.limits import brief
from chervil.common.redaction import ShortRepr
from chervil.exceptions import DecodeError, InvalidOption, UnknownEncoding
from chervil.protocol.message import Message
from chervil.protocol.policy import Policy
from chervil.protocol.tasks import (
    ENCRYPTION_HEADER,
    SIGNATURE_HEADER,
    TaskMessage,
    lay_out,
    properties_of,
    read_task,
)

_PROTOCOLS = {1: 1, 2: 2, 5: 2}  # Celery 5 speaks protocol 2, and some libraries name it after that
_SHORT_BODY = 512
_REPR_LENGTH = 1_024
_short_repr = ShortRepr().repr


class TaskFormat:
    """With `signing_keys`, only what one of them signed is parsed, unless `verify` is off."""

    def __init__(
        self,
        policy: Policy | None = None,
        protocol: int = 2,
        signing_keys: Keys | None = None,
        verify: bool = True,
        encryption_keys: Keys | None = None,
    ) -> None:
        if protocol not in _PROTOCOLS:
            raise InvalidOption(f"Celery's task protocols are 1 and 2, not {protocol!r}.")
        self.policy = policy or Policy()
        self.protocol = _PROTOCOLS[protocol]
        self._signer = None if signing_keys is None else Signer(signing_keys)
        self._verifier = self._signer if verify else None
        self._cipher = None if encryption_keys is None else Cipher(encryption_keys)

    def build(self, task: TaskMessage, serializer: str = "json", compression: str | None = None) -> Message:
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
        """Takes either protocol. Nothing is unpacked until its signature and type have passed."""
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
        """What monitors display. It travels in the clear."""
        if self._cipher:
            return "(encrypted)"
        text = brief(value, repr if is_short else _short_repr, _REPR_LENGTH)
        return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _context(message: Message) -> Context:
    """The body holds the arguments and the embedded steps. This binds it to its task, and to its labels."""
    bound = ("task", "id", "group", "group_index", "compression", ENCRYPTION_HEADER)
    return "message", message.content_type, *(repr(message.headers.get(header)) for header in bound)


def _signature(message: Message) -> tuple[str | None, bytes | None]:
    if isinstance(header := message.headers.get(SIGNATURE_HEADER), str):
        key_id, _, digest = header.rpartition(":")
        with suppress(ValueError):
            return key_id, bytes.fromhex(digest)
    return None, None
