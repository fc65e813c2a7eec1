"""Redis as a Celery broker: kombu's keys, with batches and an atomic fetch."""

from __future__ import annotations

import itertools
import math
import os
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from chervil.broker.redis_client import ask_all, is_about_a_key, read_address
from chervil.broker.routing import Route, Topology
from chervil.broker.transports.base import OutgoingMessage, Refusals, unroutable
from chervil.broker.transports.redis.bus import RedisBus
from chervil.broker.transports.redis.consumer import RedisConsumer
from chervil.broker.transports.redis.layout import Layout
from chervil.client.settings import Settings
from chervil.client.setup import store_options
from chervil.exceptions import ImproperlyConfigured, MessageRefused, StoreError
from chervil.store.calls import new_token
from chervil.store.redis.connection import Command, Link, RedisClient, read_info, setting_risks

_RISK_SECONDS = 1.0  # between two looks at the server's settings
_envelope = attrgetter("envelope")


class RedisTransport:
    def __init__(self, url: str, conf: Settings, topology: Topology) -> None:
        options = conf.broker_transport_options or {}
        self._address = read_address(url, options, conf.broker_use_ssl)
        self._conf = conf
        self._options = store_options(conf)
        self._topology = topology
        self._declared: set[str | None] = {None}
        self.location = self._address.location
        self._client = RedisClient(self._address, self._options)
        self._layout = Layout(options, self._address.database)
        self._receipt_stem = f"{self._layout.prefix}chervil.sent.{secrets.token_hex(6)}"
        self._receipt_seconds = math.ceil(10 * self._options.timeout)
        self._calls = itertools.count(new_token())
        self._risk: str | None = None
        self._ask_about_risk_at = 0.0

    def publish(self, parcels: Sequence[OutgoingMessage]) -> Refusals:
        commands: list[Command] = []
        lists: defaultdict[str, list[int]] = defaultdict(list)
        expiries: dict[str, float] = {}
        targets: dict[Route, set[str] | MessageRefused] = {}
        refused: Refusals = {}
        for index, parcel in enumerate(parcels):
            route = parcel.route
            if route.exchange.type == "fanout":
                commands.append(("PUBLISH", self._layout.channel(route), parcel.envelope))
                continue
            if (queues := targets.get(route)) is None:
                queues = targets[route] = self._queues_of(route)
            if isinstance(queues, MessageRefused):
                refused[index] = queues
                continue
            for queue in queues:
                key = self._layout.list_key(queue, parcel.priority)
                lists[key].append(index)
                if parcel.queue_expires:
                    expiries[key] = parcel.queue_expires
        if commands:
            ask_all(self._client, commands)
        if lists:
            pushes = [
                ("LPUSH", key, *map(_envelope, map(parcels.__getitem__, own))) for key, own in lists.items()
            ]
            for key, error in self._client.attempt(self._push, pushes, expiries, [next(self._calls)]).items():
                refused |= dict.fromkeys(lists[key], _refused(parcels[lists[key][0]].route, error))
        return refused

    def loss_risk(self) -> str | None:
        if (now := time.monotonic()) >= self._ask_about_risk_at:
            risks = setting_risks(self._client.attempt(lambda link, _: read_info(link)))
            self._risk = next((risk.message for risk in risks if risk.is_fatal), None)
            self._ask_about_risk_at = now + _RISK_SECONDS
        return self._risk

    def overflow_for(self, route: Route) -> None:
        return None

    def declare(self, queue: str) -> None:
        if queue not in self._declared:
            for exchange, key in self._topology.spec(queue).bindings:
                ask_all(self._client, self._layout.binding_commands("SADD", exchange, key, queue))
            self._declared.add(queue)

    def size(self, queue: str) -> int:
        return sum(self._client.ask("LLEN", key) for key in self._layout.list_keys([queue]))

    def purge(self, queue: str) -> int:
        keys = self._layout.list_keys([queue])
        commands = [("MULTI",), *(("LLEN", key) for key in keys), ("UNLINK", *keys), ("EXEC",)]
        return sum(ask_all(self._client, commands)[:-1])

    def consumer(self, queues: Sequence[str], lease: float, is_thorough: bool = True) -> RedisConsumer:
        for queue in queues:
            if any(exchange.type == "fanout" for exchange, _ in self._topology.spec(queue).bindings):
                raise ImproperlyConfigured(
                    f"The queue {queue!r} is bound to a fanout exchange, whose messages Redis does not keep. "
                    "Send the task to each worker's own queue, or use RabbitMQ."
                )
        return RedisConsumer(self._client, self._options, self._layout, queues, lease, self.declare)

    def open_bus(self) -> RedisBus:
        return RedisBus(self._conf, self._address, self._layout)

    def close(self) -> None:
        self._client.close()

    def _queues_of(self, route: Route) -> set[str] | MessageRefused:
        try:
            if route.queue and route.exchange.name:
                self.declare(route.queue)
            queues = self._layout.bound_queues(self._client, route.exchange.name, route.routing_key)
        except StoreError as error:
            if not is_about_a_key(error.__cause__):
                raise
            return _refused(route, error)
        return queues or unroutable(route)

    def _push(
        self,
        link: Link,
        is_resend: bool,
        pushes: list[Command],
        expiries: dict[str, float],
        tokens: list[int],
    ) -> dict[str, Exception]:
        """Returns the lists that refused. A receipt follows, by which a resend knows that it is a repeat."""
        receipt = f"{self._receipt_stem}.{os.getpid()}.{threading.get_ident()}"
        if is_resend and link.ask_each([("GET", receipt)]) == [b"%d" % tokens[-1]]:
            pushes = [("LLEN", push[1]) for push in pushes]  # which a key refuses if it refused the push
        commands = [*pushes, ("SET", receipt, tokens[-1], "EX", self._receipt_seconds)]
        for key, seconds in expiries.items():
            commands.append(("EXPIRE", key, math.ceil(seconds)))
        errors: dict[str, Exception] = {}
        for push, reply in zip(pushes, link.ask_each(commands), strict=False):
            if type(reply) is not int:
                if not is_about_a_key(reply):
                    tokens.append(next(self._calls))  # the receipt may have been written all the same
                    raise reply
                errors[push[1]] = reply
        return errors


def _refused(route: Route, error: Exception) -> MessageRefused:
    return MessageRefused(f"Redis does not take the message for {route.routing_key!r}: {error}")
