"""Kombu's names for things in Redis, under the transport options that change them."""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from chervil.broker.redis_client import Script
from chervil.broker.routing import Exchange, Route
from chervil.store.redis.connection import Command, RedisClient

SCRIPT = Script(Path(__file__).with_name("broker.lua"))


class Layout:
    def __init__(self, options: Mapping[str, Any], database: int) -> None:
        self.prefix: str = options.get("global_keyprefix", "")
        self.visibility_timeout = float(options.get("visibility_timeout", 3_600))
        self.keeps_queue_order = options.get("queue_order_strategy") in ("priority", "sorted")
        self._separator: str = options.get("sep", "\x06\x16")
        self._steps = sorted(options.get("priority_steps", (0, 3, 6, 9)))
        self.step_endings = [f"{self._separator}{step}" if step else "" for step in self._steps]
        fanout_prefix = options.get("fanout_prefix", True) or ""  # text, or whether to use the usual
        self._channel_prefix = (fanout_prefix if isinstance(fanout_prefix, str) else "/{db}.").format(
            db=database
        )
        self._has_fanout_patterns = options.get("fanout_patterns", True)
        self.script_keys = (
            self.prefix,
            self.prefix + options.get("unacked_key", "unacked"),
            self.prefix + options.get("unacked_index_key", "unacked_index"),
        )

    def run(self, client: RedisClient, verb: str, *arguments: Any) -> Any:
        return SCRIPT(client, verb, *self.script_keys, *arguments)

    def list_key(self, queue: str, priority: int = 0) -> str:
        """A priority rounds down to a step, and 0 is served first."""
        return self.prefix + queue + self.step_endings[max(bisect(self._steps, min(priority, 9)) - 1, 0)]

    def list_keys(self, queues: Iterable[str]) -> list[str]:
        return [self.prefix + queue + ending for ending in self.step_endings for queue in queues]

    def channel(self, route: Route) -> str:
        """Where a fanout exchange's messages are published."""
        topic = f"/{route.routing_key}" if route.routing_key and self._has_fanout_patterns else ""
        return f"{self.prefix}{self._channel_prefix}{route.exchange.name}{topic}"

    def binding_key(self, exchange: str, kind: str = "binding") -> str:
        return f"{self.prefix}_kombu.{kind}.{exchange}"

    def binding_commands(self, verb: str, exchange: Exchange, routing_key: str, queue: str) -> list[Command]:
        """`verb` is SADD or SREM. Kombu sweeps away the bindings of an exchange that has no permanent one."""
        pattern = _topic_pattern(routing_key) if exchange.type == "topic" else ""
        binding = self._separator.join((routing_key, pattern, queue))
        return [
            (verb, self.binding_key(exchange.name, kind), binding)
            for kind in ("binding", "binding_permanent")
        ]

    def bound_queues(self, client: RedisClient, exchange: str, routing_key: str) -> set[str]:
        if not exchange:
            return {routing_key}
        bindings = (
            each.decode().split(self._separator)
            for each in client.ask("SMEMBERS", self.binding_key(exchange))
        )
        return {
            self._separator.join(queue)
            for key, pattern, *queue in bindings
            if (re.match(pattern, routing_key) if pattern else key == routing_key)
        }


def _topic_pattern(routing_key: str) -> str:
    wildcards = {"*": r".*?[^\.]", "#": ".*?"}
    return "^{}$".format(
        r"\.".join(wildcards.get(word) or re.escape(word) for word in routing_key.split("."))
    )
