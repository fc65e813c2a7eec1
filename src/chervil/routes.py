"""Finds a call's options in `task_routes`, in any of the forms that Celery takes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pkgutil import resolve_name
from typing import Any

from chervil.exceptions import ImproperlyConfigured, InvalidOption, QueueNotFound
from chervil.settings import Settings

Table = dict[str | re.Pattern[str], Any]


class Router:
    def __init__(self, routes: object) -> None:
        listed = routes if isinstance(routes, list | tuple) else [routes] if routes else []
        self._rules = [_rule(route) for route in listed]
        # Only a function can route two calls of one task differently.
        self.reads_arguments = any(callable(rule) for rule in self._rules)

    def route(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
        task: object,
    ) -> Mapping[str, Any]:
        for rule in self._rules:
            found = rule(name, args, kwargs, options, task=task) if callable(rule) else _look_up(rule, name)
            if found is not None:
                return _as_options(found)
        return {}

    def fixed_routes(self) -> list[Mapping[str, Any]]:
        """Those that do not depend on a call."""
        return [_as_options(route) for rule in self._rules if not callable(rule) for route in rule.values()]


def queue_name(queue: object) -> object:
    """kombu's `Queue` objects stand for their names."""
    return getattr(queue, "name", queue) if not isinstance(queue, str) else queue


def queue_for(conf: Settings, options: Mapping[str, Any]) -> object:
    """A store has no exchanges, so there the sender works out which queue a broker would have chosen."""
    queue = queue_name(options.get("queue", conf.task_default_queue))
    if not conf.task_create_missing_queues and queue not in (declared := declared_queues(conf)):
        raise QueueNotFound(
            f"The queue {queue!r} is not in task_queues ({', '.join(declared)}). "
            "Add it there, or set task_create_missing_queues."
        )
    is_addressed = options.get("routing_key") or options.get("exchange")
    return _bound_queue(conf, options) if is_addressed and (conf.store_url or not conf.broker_url) else queue


def declared_queues(conf: Settings) -> list[str]:
    return [str(queue_name(queue)) for queue in (conf.task_default_queue, *(conf.task_queues or ()))]


def _bound_queue(conf: Settings, options: Mapping[str, Any]) -> str:
    from chervil.broker.routing import Topology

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


def _as_options(route: object) -> Mapping[str, Any]:
    return route if isinstance(route, Mapping) else {"queue": route}


def _rule(route: Any) -> Table | Callable[..., Any]:
    if isinstance(route, str):
        route = resolve_name(route)
    if isinstance(route, type):
        route = route()
    if hasattr(route, "route_for_task"):
        return lambda name, args, kwargs, options, task: route.route_for_task(name, args, kwargs)
    if callable(route):
        return route  # type: ignore[no-any-return]
    if isinstance(route, Iterable):
        return dict(route)
    raise ImproperlyConfigured(f"task_routes takes mappings and functions, not {route!r}.")


def _look_up(table: Table, name: str) -> Any:
    if name in table:
        return table[name]
    for pattern, route in table.items():
        if fnmatchcase(name, pattern) if isinstance(pattern, str) else pattern.match(name):
            return route
    return None
