"""Queues and exchanges as Celery declares them, and the way that a call takes to its queue."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from chervil.client.routes import declared_queues
from chervil.client.settings import Settings
from chervil.exceptions import InvalidOption
from chervil.utils import units
from chervil.utils.redaction import quoted

DEAD_SUFFIX = ".dead"
_LONGEST_TTL_SECONDS = 3_650 * 86_400  # RabbitMQ refuses more

# kombu's `Queue` attribute, the argument that it sets, and the factor between them.
_QUEUE_ARGUMENTS = (
    ("expires", "x-expires", 1_000),
    ("message_ttl", "x-message-ttl", 1_000),
    ("max_length", "x-max-length", 1),
    ("max_length_bytes", "x-max-length-bytes", 1),
    ("max_priority", "x-max-priority", 1),
)


class Exchange(Struct, frozen=True, array_like=True, gc=False):
    name: str = ""  # the nameless one delivers to the queue that the routing key names
    type: str = "direct"
    durable: bool = True


class Route(Struct, frozen=True, array_like=True, gc=False):
    queue: str | None  # declared before the first message goes out; None if that is the reader's task
    routing_key: str
    exchange: Exchange = Exchange()

    @classmethod
    def to(cls, queue: str) -> Route:
        return cls(queue, queue)


class QueueSpec(Struct, frozen=True):
    name: str
    bindings: tuple[tuple[Exchange, str], ...] = ()
    arguments: dict[str, Any] = {}
    durable: bool = True
    auto_delete: bool = False


class Topology:
    """The app's queues and bindings, declared exactly as Celery would: RabbitMQ refuses a difference."""

    def __init__(self, conf: Settings) -> None:
        self._conf = conf
        self._specs: dict[str, QueueSpec] = {}
        default = conf.task_default_queue
        exchange = Exchange(conf.task_default_exchange or default, conf.task_default_exchange_type)
        self._default_binding = exchange, conf.task_default_routing_key or default
        queues = conf.task_queues or ()
        for queue in queues:
            self.add(self._read(queue, queues[queue] if isinstance(queues, Mapping) else queue))
        if default not in self._specs:
            arguments = self._arguments(conf.task_default_queue_type)
            self.add(QueueSpec(default, (self._default_binding,), arguments))

    def add(self, spec: QueueSpec) -> None:
        self._specs[spec.name] = spec

    def spec(self, queue: str) -> QueueSpec:
        if queue not in self._specs:
            if queue.endswith(DEAD_SUFFIX):
                keep = units.time_limit("dead_letter_expires", self._conf.dead_letter_expires)
                lifetime = {"x-message-ttl": int(min(keep, _LONGEST_TTL_SECONDS) * 1_000)} if keep else {}
                own = self.spec(queue.removesuffix(DEAD_SUFFIX)).arguments
                kind = {"x-queue-type": "quorum"} if own.get("x-queue-type") == "quorum" else {}
                self.add(QueueSpec(queue, (), lifetime | kind))
            else:
                exchange = Exchange(queue, self._conf.task_create_missing_queue_exchange_type or "direct")
                arguments = self._arguments(self._conf.task_create_missing_queue_type)
                self.add(QueueSpec(queue, ((exchange, queue),), arguments))
        return self._specs[queue]

    def add_expiring(self, name: str, into: str, lifetimes: dict[str, int]) -> QueueSpec:
        """A queue whose messages expire into another. Only a quorum queue keeps those that find it full."""
        way_back = {
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": into,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
            "x-queue-type": "quorum",
        }
        self.add(spec := QueueSpec(name, (), lifetimes | way_back))
        return spec

    def route(self, options: Mapping[str, Any]) -> Route:
        """Routes a call by its `queue`, `exchange` and `routing_key`, under Celery's rules."""
        queue = options.get("queue") or self._conf.task_default_queue
        if not isinstance(queue, str) and hasattr(queue, "name") and queue.name not in self._specs:
            self.add(self._read(queue, queue))
        spec = self.spec(units.name("queue", getattr(queue, "name", queue)))
        own_exchange, own_key = spec.bindings[0] if spec.bindings else (Exchange(), spec.name)
        given, key = options.get("exchange"), options.get("routing_key")
        exchange = self._exchange(given, options.get("exchange_type")) if given else own_exchange
        if exchange.type == "direct" and not (given and key):
            return Route.to(spec.name)
        if not isinstance(key, str | None):
            raise InvalidOption(f"routing_key takes text, not {quoted(key)}.")
        return Route(spec.name, own_key if key is None else key, exchange)

    def _exchange(self, given: Any, kind: str | None) -> Exchange:
        if not isinstance(given, str):
            return Exchange(given.name, given.type, given.durable)
        known = (each for spec in self._specs.values() for each, _ in spec.bindings if each.name == given)
        return next(known, Exchange(given, kind or "direct"))

    def _arguments(self, queue_type: str | None) -> dict[str, Any]:
        if queue_type == "quorum":
            return {"x-queue-type": "quorum"}
        highest = self._conf.task_queue_max_priority
        return {} if highest is None else {"x-max-priority": highest}

    def _read(self, queue: Any, described: Any) -> QueueSpec:
        """`described` is a kombu `Queue`, a dict of its options, or just the name."""

        def get(option: str, default: Any = None) -> Any:
            is_dict = isinstance(described, Mapping)
            value = described.get(option) if is_dict else getattr(described, option, None)
            return default if value is None else value

        default_exchange, default_key = self._default_binding
        given = get("exchange")
        is_named = getattr(given, "name", given)
        exchange = self._exchange(given, get("exchange_type")) if is_named else default_exchange
        bindings = [(self._exchange(each.exchange, None), each.routing_key) for each in get("bindings", ())]
        if is_named or not bindings:
            bindings.insert(0, (exchange, get("routing_key") or get("binding_key") or default_key))
        own = dict(get("queue_arguments", {}))
        own |= {
            name: int(get(key) * factor) for key, name, factor in _QUEUE_ARGUMENTS if get(key) is not None
        }
        return QueueSpec(
            units.name("A queue's name", getattr(queue, "name", queue)),
            tuple(bindings),
            self._arguments(own.get("x-queue-type")) | own,
            get("durable", True),
            get("auto_delete", False),
        )


def bound_queue(conf: Settings, options: Mapping[str, Any]) -> str:
    """The one queue to which a call's exchange and routing key lead, for a store."""
    topology = Topology(conf)
    route = topology.route(options)
    exchange, key = route.exchange, route.routing_key
    if not exchange.name:
        return key
    queues = [
        queue
        for queue in dict.fromkeys([*declared_queues(conf), route.queue or key])
        for bound_to, pattern in topology.spec(queue).bindings
        if bound_to.name == exchange.name and _binds(exchange.type, pattern, key)
    ]
    if len(set(queues)) != 1:
        raise InvalidOption(
            f"On a store a job goes to one queue, but exchange {exchange.name!r} with routing_key {key!r} "
            f"leads to {' and '.join(queues) or 'none'}. Bind one in task_queues, or give only queue=."
        )
    return queues[0]


def _binds(kind: str, pattern: str, key: str) -> bool:
    if kind != "topic":
        return kind == "fanout" or pattern == key
    wildcards = {"*": r"\.[^.]*", "#": r"(\..*)?"}
    words = (wildcards.get(word) or re.escape(f".{word}") for word in pattern.split("."))
    return bool(re.fullmatch("".join(words), f".{key}"))
