"""Calls to the library's functions, which load it if it is missing."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import hiredis

from chervil.exceptions import OperationalError, StoreFull
from chervil.store.calls import without_effect
from chervil.store.protocol import StoreOptions
from chervil.store.receipts import Sender, Senders
from chervil.store.records import FORMAT_VERSION
from chervil.store.redis import damage, library
from chervil.store.redis.client import Client
from chervil.store.redis.link import Command, Link
from chervil.store.redis.wire import Staged

# Long payloads are framed here, since hiredis would copy each of them twice more.
_BEFORE_PAYLOAD = b"*5\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n"
_AFTER_PAYLOAD = b"\r\n$2\r\nEX\r\n$%d\r\n%b\r\n"
_SLOWEST_LINK = 16_000  # bytes a second. The first staged payload must last until the others have arrived.
_RECEIPT = struct.Struct(">xdd")  # ends the sender's name; then how long its receipt is kept, and the stamp
_NO_RECEIPT = _RECEIPT.pack(0, 0)


class Functions:
    def __init__(self, client: Client, options: StoreOptions) -> None:
        address = client.address
        self._attempt = client.attempt
        self._options = options
        self._senders = Senders(options)
        self._replicas = address.replicas
        self._key_prefix = address.key_prefix.encode()
        channels = address.channel_prefix.encode() + b"\0"
        flags = options.create, options.accept_risks
        self._contexts = [struct.pack("???", *flags, is_resend) + channels for is_resend in (False, True)]
        self._location = address.location

    def call(self, verb: str, *args: Any) -> Any:
        return self._attempt(self._call, verb, args)

    def call_once(self, verb: str, args: Sequence[Any], stamp: int, staged: Staged | None = None) -> Any:
        """As `call`, with a receipt, so that a resend changes nothing and gets the first reply.

        A call that adds jobs has `staged` payloads, which go first, and waits for the replicas afterwards.
        """
        sender = self._senders.take(stamp)
        exchange = self._call_and_replicate if self._replicas and staged is not None else self._call
        try:
            reply = self._attempt(exchange, verb, args, staged, sender)
        except OperationalError as error:
            is_full = isinstance(error, StoreFull) and not self._replicas
            is_refused = is_full or str(error.__cause__).startswith("CHERVIL_EVICTS")
            if (is_refused and sender.tries == 1) or not sender.tries:
                without_effect(error)
            raise
        self._senders.give_back(sender)
        return reply

    def _call(
        self,
        link: Link,
        is_resend: bool,
        verb: str,
        args: Sequence[Any],
        staged: Staged | None = None,
        sender: Sender | None = None,
    ) -> Any:
        context = self._contexts[is_resend]
        if sender is None:
            context += _NO_RECEIPT
        else:
            sender.tries += 1
            context += sender.name + _RECEIPT.pack(self._senders.keep, sender.stamp)
        command: Command = (b"FCALL", library.FUNCTIONS[verb], b"1", self._key_prefix, *args, context)
        try:
            if staged:
                pieces = [*self._staging(staged), hiredis.pack_command(command)]
                return self._unwrap(link.ask_packed(pieces, len(staged) + 1))
            return self._unwrap(link.ask(command))
        except hiredis.ReplyError as error:
            if not str(error).startswith("ERR Function not found"):
                raise
        if not self._options.create and not link.ask(("EXISTS", self._key_prefix + b"store")):
            raise hiredis.ReplyError("CHERVIL_MISSING")
        try:
            link.ask(("FUNCTION", "LOAD", "REPLACE", library.SOURCE))
        except hiredis.ReplyError as error:
            # A full Redis loads no library, and would stay full if workers could not drain it.
            if verb in library.ADDING or not str(error).startswith("OOM"):
                raise
            command = (b"EVAL", library.as_script(verb), *command[2:])
        return self._unwrap(link.ask(command))

    def _unwrap(self, reply: Any) -> Any:
        """Logs the report that comes around a reply when the call has found something missing."""
        if type(reply) is not list or not reply or type(reply[0]) is not hiredis.ReplyError:
            return reply
        damage.report(self._location, reply[1])
        return reply[2]

    def _staging(self, staged: Staged) -> list[bytes]:
        pieces: list[bytes] = []
        travel_time = sum(map(len, staged.values())) // _SLOWEST_LINK
        seconds = b"%d" % (math.ceil(self._options.timeout) + 1 + travel_time)
        after_payload = _AFTER_PAYLOAD % (len(seconds), seconds)
        for name, payload in staged.items():
            key = b"%bstaged:%b" % (self._key_prefix, name)
            pieces += _BEFORE_PAYLOAD % (len(key), key, len(payload)), payload, after_payload
        return pieces

    def _call_and_replicate(self, link: Link, *call: Any) -> Any:
        reply = self._call(link, *call)
        # WAIT covers only this connection's writes, and a resend that found its receipt has made none.
        link.ask(("HSET", self._key_prefix + b"store", "format", FORMAT_VERSION))
        reached = link.ask(("WAIT", self._replicas, math.ceil(1000 * min(self._options.timeout / 4, 1))))
        if reached < self._replicas:
            raise TimeoutError(
                f"the primary has the write, but only {reached} of {self._replicas} replicas do"
            )
        return reply
