"""Which failures pass, and what to tell the user about the others."""

from __future__ import annotations

import ssl
from urllib.parse import unquote

import hiredis
import redis

from chervil.exceptions import ChervilError, StoreError, StoreFull, UnknownParent
from chervil.store.records import FORMAT_VERSION
from chervil.store.redis.address import Address
from chervil.store.redis.risks import evicts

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


def refusal_for(error: Exception, address: Address) -> ChervilError | None:
    """The error to raise if trying again cannot help."""
    where, text = f"Redis at {address.location}", str(error)
    code, detail, *_ = (*text.split(" "), "")
    if isinstance(error, redis.AuthenticationError) or code in ("NOAUTH", "WRONGPASS"):
        return StoreError(f"{where} refused the login. Check the user and password in the URL.")
    if isinstance(error.__context__, ssl.SSLCertVerificationError):
        return StoreError(f"{where} has a certificate that is not trusted ({text}). Set ?ssl_ca_certs=.")
    if isinstance(error, hiredis.ProtocolError | redis.InvalidResponse):
        return StoreError(f"{where} does not answer as Redis does. Check the host and port.")
    if not isinstance(error, hiredis.ReplyError | redis.ResponseError):
        return None
    if code == "MOVED" and address.topology != "cluster":
        return StoreError(f"{where} is part of a cluster. Use a redis+cluster:// URL.")
    if code in _PASSING or text.startswith(_PASSING_WITHOUT_A_CODE):
        return None
    if code == "CHERVIL_PARENT":
        return UnknownParent(
            f"The parent {unquote(detail)!r} is not in the store, or its result is not kept. "
            "Add it first, and keep its result."
        )
    if code == "CHERVIL_MISSING":
        return StoreError(f"{where} holds no store yet. Check the URL, or add a job or start a worker.")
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
    if text.startswith("ERR unknown command") and "FCALL" in text:
        return StoreError(f"{where} has no functions. Chervil needs Redis 7 or later.")
    if code == "NOPERM":
        return StoreError(f"{where} denied a command ({text}). Grant the ACL rules in docs/redis.md.")
    if code == "WRONGTYPE" or "user_function:" in text or "user_script:" in text:
        return StoreError(
            f"Chervil's script failed in {where}: {text}. Check that nothing else writes to the keys that "
            f"begin with {address.key_prefix}."
        )
    return StoreError(f"{where} refused a command: {text}")
