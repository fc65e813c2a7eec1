"""Finds the parts of a Celery app that only Celery's own worker can run."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import celery
from celery import signals
from celery.utils.imports import qualname, symbol_by_name

from chervil.client.celery_settings import ROWS
from chervil.client.settings import CELERY_DEFAULTS, Settings, refused_settings, typed
from chervil.contrib.celery import settings
from chervil.worker.config import POOL_ALIASES, POOLS

# Celery's steps that one of the app's may require. Ours has a timer, and connects and consumes by itself.
_PROVIDED_STEPS = (
    "celery.worker.components.Timer",
    "celery.worker.consumer.connection.Connection",
    "celery.worker.consumer.tasks.Tasks",
)
_STEP_METHODS = ("__init__", "include_if", "create", "start", "stop", "close", "terminate")
# Members of Celery's worker and consumer that ours has nothing in the place of.
_MACHINERY = frozenset(
    {"pool", "hub", "autoscaler", "blueprint", "statedb", "beat", "state", "semaphore", "connection"}
    | {"task_consumer", "qos", "event_dispatcher", "gossip", "heart", "strategies", "task_buckets"}
    | {"add_task_queue", "cancel_task_queue", "reset_rate_limits", "call_soon", "stop", "terminate"}
)
_BOOKKEEPING = frozenset({"active_requests", "reserved_requests", "total_count"})  # in celery.worker.state
_UNSENT_SIGNALS = ("user_preload_options", "eventlet_pool_started", "eventlet_pool_apply")
# Our settings for what Celery's own code does here.
_DECIDED_BY_CELERY = (
    *("name_main_after_app", "read_celery_environment", "result_needs_backend"),
    *("store_default_sqlite", "unknown_call_options"),
)


def refusals(app: celery.Celery, conf: Settings) -> Iterator[str]:
    yield from _settings(app, conf)
    for name, task in sorted(app.tasks.items()):
        yield from _task(name, task)
    for step in own_steps(app, "worker"):
        yield from _step(step, _STEP_METHODS)
    for step in own_steps(app, "consumer"):
        yield from _step(step, (*_STEP_METHODS, "shutdown"))
    for name in _UNSENT_SIGNALS:
        if getattr(signals, name).receivers and (conf.worker_pool == "eventlet" or "eventlet" not in name):
            yield f"The signal {name} has a receiver, and is not sent."
    for name, command in custom_commands().items():
        if used := _machinery_used(command, 0):
            yield f"The control command {name} uses {used}, which this worker does not have."


def custom_commands() -> dict[str, Callable[..., Any]]:
    from celery.worker.control import Panel

    return {name: each for name, each in Panel.data.items() if each.__module__ != Panel.__module__}


def own_steps(app: celery.Celery, blueprint: str) -> list[Any]:
    """The classes of the app's own bootsteps, each after those that it requires."""
    ordered: list[Any] = []
    seen = set()

    def visit(named: Any) -> None:
        if (step := symbol_by_name(named)) not in seen and not _is_celerys(step):
            seen.add(step)
            for required in step.requires:
                visit(required)
            ordered.append(step)

    for step in sorted(map(symbol_by_name, app.steps[blueprint]), key=lambda step: (step.last, step.name)):
        visit(step)
    return ordered


def _settings(app: celery.Celery, conf: Settings) -> Iterator[str]:
    yield from refused_settings(conf)
    for name in _DECIDED_BY_CELERY:
        usual = CELERY_DEFAULTS[name]
        if typed(name, app.conf.get(name, usual), CELERY_DEFAULTS) != usual:
            yield f"The setting {name} cannot be honoured, since Celery's own code decides that. Remove it."
    pool = conf.worker_pool
    if not isinstance(pool, str) or POOL_ALIASES.get(pool, pool) not in POOLS:
        yield f"worker_pool names the custom pool {pool if isinstance(pool, str) else qualname(pool)}."
    if conf.worker_state_db:
        yield "worker_state_db is not written. Revokes are kept by the other workers and the result backend."
    if settings.uses_store(app):
        yield from _store_settings(app, conf)
    elif conf.store_url:
        yield f"store_url names a store, but Celery sends tasks there only through {settings.TRANSPORT}."
    yield from settings.useless_keys(conf)
    for queue in app.amqp.queues.values():
        is_quorum = (queue.queue_arguments or {}).get("x-queue-type") == "quorum"
        if is_quorum and queue.exchange and queue.exchange.type != "direct":
            yield (
                f"The quorum queue {queue.name} has a {queue.exchange.type} exchange, so Celery delays its "
                "tasks in queues that only Celery's worker declares."
            )


def _store_settings(app: celery.Celery, conf: Settings) -> Iterator[str]:
    if conf.store_url != settings.store_url(app):
        yield "The worker was given another store than the one to which the app sends its tasks."
    if app.conf.task_protocol != 2:
        yield "A store carries only task_protocol = 2."
    if str(app.conf.result_backend).startswith("rpc"):
        yield "The result backend rpc:// needs a broker. Use chervil://."
    for queue in app.amqp.queues.values():
        if queue.exchange and queue.exchange.type == "fanout":
            yield f"The queue {queue.alias or queue.name} is a broadcast, which a store does not have."


def _task(name: str, task: Any) -> Iterator[str]:
    strategy = task.Strategy
    if strategy != celery.Task.Strategy and symbol_by_name(strategy).__module__ != "celery.worker.strategy":
        yield f"The task {name} has a Strategy of its own."
    elif task.__class__.start_strategy is not celery.Task.start_strategy:
        yield f"The task {name} overrides start_strategy."
    request = symbol_by_name(task.Request)
    for method in ("terminate", "cancel"):
        if getattr(request, method).__module__ != "celery.worker.request":
            yield f"The Request of {name} overrides {method}. Use the task_revoked signal."
    if task.acks_late:
        for option in ("acks_on_failure_or_timeout", "acks_on_failure", "acks_on_timeout"):
            if getattr(task, option, None) is False:
                yield f"The task {name} has {option}=False. {ROWS[f'task_{option}'].note}"
                break


def _step(step: Any, methods: tuple[str, ...]) -> Iterator[str]:
    for required in map(symbol_by_name, step.requires):
        if _is_celerys(required) and required.name not in _PROVIDED_STEPS:
            yield f"The bootstep {step.name} requires {required.name}."
    if hasattr(step, "register_with_event_loop"):
        yield f"The bootstep {step.name} has register_with_event_loop, and this worker has no hub."
    for method in methods:
        if used := _machinery_used(getattr(step, method, None), 1):
            yield f"The bootstep {step.name} uses {used} in {method}, which this worker does not have."


def _is_celerys(step: Any) -> bool:
    return bool(step.__module__.startswith("celery.worker."))


def _machinery_used(function: Any, position: int) -> str | None:
    """Looks in a function's code for a path such as `worker.consumer.qos`, from one of its parameters."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or code.co_argcount <= position:
        return None
    if kept := _BOOKKEEPING.intersection(code.co_names):
        return f"celery.worker.state.{min(kept)}"
    parameter, path = code.co_varnames[position], ""
    for before, each in pairwise(dis.get_instructions(code)):
        loaded = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
        if before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and loaded == parameter:
            path = parameter
        if not (path and each.opname in ("LOAD_ATTR", "LOAD_METHOD")):
            path = ""
        elif each.argval in _MACHINERY:
            return f"{path}.{each.argval}"
        else:
            path = f"{path}.{each.argval}" if each.argval in ("consumer", "controller") else ""
    return None
