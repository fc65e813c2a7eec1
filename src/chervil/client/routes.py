"""Finds a call's options in `task_routes`, in any of the forms that Celery takes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pkgutil import resolve_name
from typing import Any

from chervil.client.settings import Settings
from chervil.exceptions import ImproperlyConfigured, QueueNotFound
from chervil.utils.redaction import quoted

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
        """The routes that are given as mappings, and so do not depend on a call's arguments."""
        return [_as_options(route) for rule in self._rules if not callable(rule) for route in rule.values()]


def queue_name(queue: object) -> object:
    """kombu's `Queue` objects stand for their names."""
    return getattr(queue, "name", queue) if not isinstance(queue, str) else queue


def queue_for(conf: Settings, options: Mapping[str, Any]) -> object:
    queue = queue_name(options.get("queue", conf.task_default_queue))
    if not conf.task_create_missing_queues and queue not in (declared := declared_queues(conf)):
        raise QueueNotFound(
            f"The queue {queue!r} is not in task_queues ({', '.join(declared)}). "
            "Add it there, or set task_create_missing_queues."
        )
    return queue


def declared_queues(conf: Settings) -> list[str]:
    return [str(queue_name(queue)) for queue in (conf.task_default_queue, *(conf.task_queues or ()))]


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
    raise ImproperlyConfigured(f"task_routes takes mappings and functions, not {quoted(route)}.")


def _look_up(table: Table, name: str) -> Any:
    if name in table:
        return table[name]
    for pattern, route in table.items():
        if fnmatchcase(name, pattern) if isinstance(pattern, str) else pattern.match(name):
            return route
    return None
