"""Connections to Redis: a small pool, retries, failures, and subscriptions."""

from __future__ import annotations

import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from urllib.parse import unquote

import hiredis

from chervil.exceptions import (
    ChervilError,
    StoreError,
    StoreFull,
    StoreUnavailable,
    UnknownParent,
)
from chervil.store.common import IdleConnections, reset_after_fork, store_calls_in_progress, tries
from chervil.store.protocol import Risk, StoreMissing, StoreOptions, Topic
from chervil.store.records import FORMAT_VERSION, Notification
from chervil.store.redis import wire
from chervil.store.redis.address import Address
from chervil.store.redis.link import FAILURES, Dialer, Link

# Replies that mean "not here" or "not now". An ASK is never followed: half of the keys are still behind.
_PASSING = frozenset(
    {"ASK", "BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "MOVED", "NOREPLICAS", "READONLY", "TRYAGAIN"}
    | {"UNBLOCKED"}
)
# The server changed between two commands of one try: it was demoted, or lost the library just loaded.
# Or it is at `maxclients`.
_PASSING_WITHOUT_A_CODE = (
    "ERR WAIT cannot be used with replica",
    "ERR Function not found",
    "ERR max number of clients",
)

Reply = TypeVar("Reply")


def read_info(link: Link) -> dict[str, str]:
    """The fields of INFO, or none if this user may not run it."""
    try:
        text: str = link.ask(("INFO",)).decode(errors="replace")
    except hiredis.ReplyError as error:
        if not str(error).startswith(("NOPERM", "ERR unknown command")):
            raise
        return {}
    return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)


def version_risk(info: dict[str, str]) -> Risk | None:
    version = info.get("redis_version")
    if version and int(version.partition(".")[0]) < 7:
        return Risk(
            f"This is Redis {version}, and a store needs 7 or later. Upgrade it, or use it as a broker.",
            is_fatal=True,
        )
    return None


def evicts(server: str, policy: str) -> str:
    return (
        f"{server} has a memory limit and maxmemory-policy {policy}, so it deletes jobs when it is full. "
        "Set maxmemory-policy to noeviction."
    )


def setting_risks(info: dict[str, str]) -> Iterator[Risk]:
    if not info:
        yield Risk("Redis denies INFO, so its eviction and persistence were not checked. Grant +info.")
    policy = info.get("maxmemory_policy", "")
    if policy.startswith("allkeys-") and info.get("maxmemory") != "0":
        yield Risk(evicts("Redis", policy), is_fatal=True)
    if info.get("aof_enabled") == "0":
        yield Risk(
            "Redis has AOF off, so a crash of the server loses every job since its last snapshot. "
            "Set appendonly to yes."
        )


def refusal_for(error: Exception, address: Address) -> ChervilError | None:
    """The error to raise if trying again cannot help."""
    where, text = f"Redis at {address.location}", str(error)
    code, detail, *_ = (*text.split(" "), "")
    if code in ("NOAUTH", "WRONGPASS") or text.startswith("ERR AUTH"):
        if address.login.provider:  # a token ran out, and a new connection gets another
            return None
        return StoreError(f"{where} refused the login. Check the user and password in the URL.")
    if isinstance(error, ssl.SSLCertVerificationError):
        return StoreError(f"{where} has a certificate that is not trusted ({text}). Set ?ssl_ca_certs=.")
    if isinstance(error, hiredis.ProtocolError):
        return StoreError(f"{where} does not answer as Redis does. Check the host and port.")
    if not isinstance(error, hiredis.ReplyError):
        return None
    if code == "MOVED" and address.topology != "cluster":
        return StoreError(f"{where} is part of a cluster. Use a redis+cluster:// URL.")
    if code == "CROSSSLOT":
        return StoreError(
            f"{where} is a cluster, where keys used together must share a slot. Set global_keyprefix "
            "to a name in braces, such as '{celery}', in the transport options of the broker and the backend."
        )
    if code in _PASSING or text.startswith(_PASSING_WITHOUT_A_CODE):
        return None
    if code == "CHERVIL_PARENT":
        return UnknownParent(
            f"The parent {unquote(detail)!r} is not in the store, or its result is not kept. "
            "Add it first, and keep its result."
        )
    if code == "CHERVIL_MISSING":
        return StoreMissing(f"{where} holds no store yet. Check the URL, or add a job or start a worker.")
    if code == "CHERVIL_FORMAT":
        return StoreError(
            f"{where} holds a store of format {detail}, and this version of Chervil reads format "
            f"{FORMAT_VERSION}. Upgrade Chervil."
        )
    if code == "CHERVIL_EVICTS":
        return StoreError(f"{evicts(where, detail)} To add jobs anyway, set store_accept_risks.")
    if code == "OOM":
        return StoreFull(f"{where} is out of memory. Let workers drain it, or raise its maxmemory.")
    if code == "MISCONF":
        return StoreFull(f"{where} cannot write to its disk, and so takes no writes. Free some space.")
    if "undeclared key" in text or "KEYS array" in text:
        return StoreError(
            f"{where} lets a script touch only keys that were named in advance, and a store finds its keys "
            "as it goes. Use this server as a broker, or another as the store."
        )
    if text.startswith("ERR Error compiling script"):
        return StoreError(
            f"{where} has neither functions (FCALL) nor script flags, and a store needs one of them. "
            f"Both came with Redis 7. This server can still be a broker. ({text.strip()})"
        )
    if code == "NOPERM":
        return StoreError(
            f"{where} denied a command ({text}). Grant the ACL rules in docs/reference/redis.md."
        )
    if code == "WRONGTYPE" or "user_function:" in text or "user_script:" in text:
        return StoreError(
            f"Chervil's script failed in {where}: {text}. Check that nothing else writes to the keys that "
            f"begin with {address.key_prefix}."
        )
    return StoreError(f"{where} refused a command: {text}")


class RedisClient:
    """A process's pool of connections to one server, with retries until the store's timeout."""

    def __init__(self, address: Address, options: StoreOptions) -> None:
        self.address = address
        self._options = options
        self._dialer = Dialer(address)
        self._failed_at = 0.0
        self.reset()
        reset_after_fork(self)

    def ask(self, *command: str | bytes | int) -> Any:
        return self.attempt(lambda link, _: link.ask(command))

    def attempt(self, exchange: Callable[..., Reply], *args: Any) -> Reply:
        """Runs `exchange(link, is_resend, *args)`, again on new connections if need be, until the timeout."""
        started, timeout = time.monotonic(), self._options.timeout
        permits = self._permits
        while True:
            try:
                permits.get(True, timeout)
                break
            except Empty:
                # Busy connections time out on silence. If none has failed, the server is answering them.
                if self._failed_at > started or store_calls_in_progress() > 1:
                    raise StoreUnavailable(
                        f"All {self._options.pool_size} connections to {self.address.location} stayed busy "
                        f"for {timeout:g} s. Check the server, or raise the pool size."
                    ) from None
                started = time.monotonic()
        try:
            # A try gets half of the time, which leaves some for a new connection if this one is silent.
            return self._try(timeout / 2, exchange, False, args)
        except FAILURES as error:
            return self._retry(error, started, lambda left: self._try(left, exchange, True, args))
        finally:
            permits.put(None)

    def dial(self, prepare: Callable[[Link], Reply]) -> Reply:
        """Hands `prepare` a connection of its own, outside the pool."""

        def connect(timeout: float) -> Reply:
            link = self._dialer.dial(timeout)
            try:
                return prepare(link)
            except BaseException:
                link.close()
                raise

        started = time.monotonic()
        try:
            return connect(self._options.timeout / 2)
        except FAILURES as error:
            return self._retry(error, started, connect)

    def close(self) -> None:
        self._idle.close()

    def reset(self) -> None:
        self._idle: IdleConnections[Link] = IdleConnections()
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(self._options.pool_size):
            self._permits.put(None)

    def _try(
        self, timeout: float, exchange: Callable[..., Reply], is_resend: bool, args: Sequence[Any]
    ) -> Reply:
        link = self._idle.take() or self._dialer.dial(timeout)
        try:
            link.set_timeout(timeout)
            reply = exchange(link, is_resend, *args)
        except BaseException as error:
            link.close()  # a reply may still be on its way
            # If one connection broke, the idle ones probably did too. They are kept after a failure to
            # connect, since at `maxclients` they could not be replaced.
            if isinstance(error, FAILURES) and not refusal_for(error, self.address):
                self.close()
            raise
        self._idle.put(link)
        return reply

    def _retry(self, error: Exception, started: float, again: Callable[[float], Reply]) -> Reply:
        waits = tries(self._options, started)
        while not (refusal := refusal_for(error, self.address)):
            self._failed_at = time.monotonic()
            left = next(waits, None)
            if left is None:
                raise StoreUnavailable(
                    f"Redis at {self.address.location} could not be used for {self._options.timeout:g} s "
                    f"({str(error).rstrip('.')}). Check that it is running, and that the URL is right."
                ) from error
            try:
                return again(min(left, self._options.timeout / 2))
            except FAILURES as next_error:
                # A short try divides its time among its steps, so it can time out well before the deadline.
                # That says less about the cause than the error before it.
                if left >= self._options.timeout / 2 or not isinstance(next_error, TimeoutError):
                    error = next_error
        raise refusal from error


class RedisListener:
    def __init__(
        self,
        link: Link,
        address: Address,
        topic: Topic,
        timeout: float,
        channel: str = "",
        more: Sequence[str] = (),
    ) -> None:
        channels = [channel] if channel else [address.channel_prefix + each for each in (topic, *more)]
        link.ask(("SUBSCRIBE", *channels))
        link.set_timeout(0)
        self._link = link
        self._location = address.location
        self._patience = timeout / 2
        self._heard_at = time.monotonic()
        self._pinged_at: float | None = None

    def fileno(self) -> int:
        return self._link.socket.fileno()

    def read(self) -> Notification:
        notification = Notification()
        try:
            self._drain(notification)
            self._check_pulse()
        except (OSError, hiredis.HiredisError) as error:
            raise StoreUnavailable(
                f"Lost the subscription to Redis at {self._location} ({error})."
            ) from error
        return notification

    def close(self) -> None:
        self._link.close()

    def _drain(self, notification: Notification) -> None:
        while True:
            try:
                reply = self._link.receive()
            except (BlockingIOError, ssl.SSLWantReadError):
                return
            if isinstance(reply, hiredis.ReplyError):
                raise reply
            self._heard_at, self._pinged_at = time.monotonic(), None
            self._hear(notification, reply)

    def _hear(self, notification: Notification, reply: list[bytes]) -> None:
        if reply[0] == b"message":
            wire.add_notification(notification, reply[2])

    def _check_pulse(self) -> None:
        now = time.monotonic()
        if self._pinged_at is not None:
            if now - self._pinged_at > self._patience:
                raise TimeoutError("it has gone silent")
        elif now - self._heard_at > self._patience:
            self._link.send(("PING",))
            self._pinged_at = now
