"""The settings of a Redis server that endanger jobs. They come from INFO, as hosts often deny CONFIG."""

from __future__ import annotations

from collections.abc import Iterator

import hiredis

from chervil.store.protocol import Risk
from chervil.store.redis.link import Link


def read_info(link: Link) -> dict[str, str]:
    """Empty if this user may not ask."""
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
        return Risk(f"This is Redis {version}, and Chervil needs 7 or later. Upgrade it.", is_fatal=True)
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
