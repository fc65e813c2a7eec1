"""What the live workers' code says of their tasks, and the rates that an operator has set in its place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import msgspec

from chervil.store.protocol import Store
from chervil.store.records import Limits, Scope, Swap

_DECLARATIONS = "worker-limits"
_RATES = "operator-rate-limits"

Rates = dict[str, float | None]  # by task; None lifts the code's rate


def operator_rates(store: Store) -> Rates:
    return {task: msgspec.json.decode(value) for task, value in store.entries(_RATES).items()}


def override_rate(store: Store, task: str, rate: float | None) -> None:
    """It holds in place of the code's rate, until it is set to that rate again."""
    in_code = strictest(limits.get(task) for limits in declarations(store).values()).rate
    store.add([], [Swap(_RATES, task, None if rate == in_code else msgspec.json.encode(rate))])


def restore_rates(store: Store, rates: Rates) -> None:
    for task, rate in rates.items():
        store.add([], [Swap(_RATES, task, msgspec.json.encode(rate), checked=True)])


def declaration(worker_key: str, limits: Mapping[str, Limits] | None, ttl: float) -> Swap:
    """With no `limits`, it is withdrawn."""
    return Swap(_DECLARATIONS, worker_key, None if limits is None else msgspec.json.encode(limits), ttl=ttl)


def declarations(store: Store) -> dict[str, dict[str, Limits]]:
    """By worker, and then by task."""
    found = store.entries(_DECLARATIONS)
    return {key: msgspec.json.decode(value, type=dict[str, Limits]) for key, value in found.items()}


def strictest(limits: Iterable[Limits | None]) -> Limits:
    given = [each for each in limits if each]
    return Limits(
        min((each.concurrency for each in given if each.concurrency), default=None),
        min((each.rate for each in given if each.rate), default=None),
    )


def set_task_limits(store: Store, limits: Mapping[str, Limits | None]) -> None:
    """For a worker that has the store to itself, as in a test."""
    stored = store.limits("task")
    for task, wanted in limits.items():
        if stored.get(scope := Scope("task", task)) != wanted:
            store.set_limits(scope, wanted)
