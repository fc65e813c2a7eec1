"""Joins the Lua files into one library of Redis functions, loads it, and calls it.

Unlike a script, a library is not run again from the top on each call. It is named after its source, so
that the versions in a rolling deploy do not replace each other. Where a service has no functions, the
same source runs as scripts.
"""

from __future__ import annotations

import logging
import math
import re
import struct
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

import hiredis

from chervil.exceptions import OperationalError, StoreFull
from chervil.store import records
from chervil.store.common import Sender, Senders, without_effect
from chervil.store.protocol import StoreOptions
from chervil.store.records import FORMAT_VERSION
from chervil.store.redis.connection import RedisClient
from chervil.store.redis.link import Command, Link, Script
from chervil.store.redis.wire import Staged

_SHARED = (
    *("layout", "limits", "map", "jobs", "notifications", "indexes", "damage"),
    *("lines", "unique_locks", "workflows", "moves", "requeue"),
)
_SCOPED = (
    *("named_limits", "calls", "offers", "fastpath", "repair", "recount", "verbs/audit"),
    *(f"verbs/{name}" for name in ("add", "claim", "settle", "change", "tick", "read", "restore")),
)
_CONSTANTS = (
    "FORMAT_VERSION",
    "MAX_BATCH_JOBS",
    "MAX_BATCH_BYTES",
    "PARENT_BYTES",
    "MAX_KEPT_PAYLOAD",
    "MAX_HISTORY",
    "MAX_OVERSLEEP",
    "MAX_SIGNALS",
    "MAX_WATCHED_PRIORITIES",
    "FRONT_SIZE",
    "LANE_PRIORITIES",
    "LIMIT_GRACE_SECONDS",
    "LIMIT_PATIENCE_SECONDS",
    "LIMIT_AUDIT_SECONDS",
)

_ALLOW_OOM = "'allow-oom'"
ADDING = ("add", "add_one", "restore")  # a full Redis refuses only these, so that workers can drain it
_NO_SUCH_COMMAND = re.compile(r"ERR (unknown command|.*command.* not (available|supported))", re.IGNORECASE)

log = logging.getLogger("chervil")

_WORDS = {
    "job": "Jobs that are lost, and will not run",
    "result": "Results and dead letters that are lost",
    "input": "Jobs whose arguments are lost, and which are now dead letters",
    "index": "Jobs that were put back in an index",
    "queue": "Queues that were listed again",
    "line": "Jobs that were put back in order behind their group key or limit",
    "count": "Group keys and limits whose jobs were counted again",
    "edge": "Jobs whose parents' endings were applied again",
    "key": "Jobs that took their unique key again",
    "holder": "Lost jobs whose unique key was freed",
    "workflow": "Workflows that were counted again",
    "header": "Keys that were rebuilt",
}

# Long payloads are framed here, since hiredis would copy each of them twice more.
_BEFORE_PAYLOAD = b"*5\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n"
_AFTER_PAYLOAD = b"\r\n$2\r\nEX\r\n$%d\r\n%b\r\n"
_SLOWEST_LINK = 16_000  # bytes a second. The first staged payload must last until the others have arrived.
_RECEIPT = struct.Struct(">xdd")  # ends the sender's name; then how long its receipt is kept, and the stamp
_NO_RECEIPT = _RECEIPT.pack(0, 0)


def _read(name: str) -> str:
    return (files("chervil.store.redis") / "lua" / f"{name}.lua").read_text()


def _join() -> str:
    constants = "".join(f"local {name} = {getattr(records, name)}\n" for name in _CONSTANTS)
    return (
        constants
        + "".join(map(_read, _SHARED))
        + "".join(f"do (function()\n{_read(name)}end)() end\n" for name in _SCOPED)
    )


_BODY = _join()
_NAME = f"chervil_{sha256(_BODY.encode()).hexdigest()[:12]}"

# While a library loads it has no `pairs`, with which to go through the verbs itself.
FUNCTIONS = {
    verb: f"{_NAME}_{verb}" for verb in re.findall(r"^(?:function )?verbs\.(\w+)", _BODY, re.MULTILINE)
}
SOURCE = f"#!lua name={_NAME}\n{_BODY}" + "".join(
    f"register('{name}', verbs.{verb}, {{{'' if verb in ADDING else _ALLOW_OOM}}})\n"
    for verb, name in FUNCTIONS.items()
)


@cache
def as_script(verb: str) -> Script:
    """One verb for EVALSHA, which is slower but needs no library."""
    flags, is_adding = ("", "true") if verb in ADDING else (" flags=allow-oom", "false")
    return Script(f"#!lua{flags}\n{_BODY}return perform(verbs.{verb}, KEYS, ARGV, {is_adding})".encode())


def report(location: str, kinds: Sequence[Sequence[Any]]) -> None:
    """Logs lost keys. Each of `kinds` has a kind of loss, its count, and the first few names."""
    for kind, count, *names in kinds:
        named = b", ".join(names).decode(errors="replace") + (", …" if count > len(names) else "")
        log.error(
            "Keys were evicted or deleted in Redis at %s. %s: %d (%s)",
            *(location, _WORDS[kind.decode()], count, named),
        )


class Functions:
    """Calls the library's functions, and loads the library if the server lacks it."""

    def __init__(self, client: RedisClient, options: StoreOptions) -> None:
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
        self._has_functions = True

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
        if not self._has_functions:
            if staged:
                link.ask_packed(self._staging(staged), len(staged))
            return self._run_as_script(link, verb, (*args, context))
        command: Command = (b"FCALL", FUNCTIONS[verb], b"1", self._key_prefix, *args, context)
        try:
            if staged:
                pieces = [*self._staging(staged), hiredis.pack_command(command)]
                return self._unwrap(link.ask_packed(pieces, len(staged) + 1))
            return self._unwrap(link.ask(command))
        except hiredis.ReplyError as error:
            if _NO_SUCH_COMMAND.match(str(error)):
                self._has_functions = False
            elif not str(error).startswith("ERR Function not found"):
                raise
        if self._has_functions and self._load(link, verb):
            return self._unwrap(link.ask(command))
        return self._run_as_script(link, verb, command[4:])

    def _load(self, link: Link, verb: str) -> bool:
        """Loads the library. Returns False if this call must run as a script instead."""
        if not self._options.create and not link.ask(("EXISTS", self._key_prefix + b"store")):
            raise hiredis.ReplyError("CHERVIL_MISSING")
        try:
            link.ask(("FUNCTION", "LOAD", "REPLACE", SOURCE))
        except hiredis.ReplyError as error:
            if _NO_SUCH_COMMAND.match(str(error)):
                self._has_functions = False
            # A full Redis loads no library, and would stay full if workers could not drain it.
            elif verb in ADDING or not str(error).startswith("OOM"):
                raise
            return False
        return True

    def _run_as_script(self, link: Link, verb: str, args: Sequence[Any]) -> Any:
        return self._unwrap(as_script(verb).run(link, [self._key_prefix], args))

    def _unwrap(self, reply: Any) -> Any:
        """Logs the report that comes around a reply when the call has found something missing."""
        if type(reply) is not list or not reply or type(reply[0]) is not hiredis.ReplyError:
            return reply
        report(self._location, reply[1])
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
