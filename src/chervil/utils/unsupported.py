"""The members and parameters of Celery's classes that Chervil refuses, each with what to use instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn, TypeVar

from chervil.exceptions import ChervilError, InvalidOption

Class = TypeVar("Class", bound=type)

_SIGNALS = "Use settings and signals."
_REDIS = "Use a client of your own, such as redis.Redis.from_url(url)."

# By Celery's class, then by the members' names.
MEMBERS = {
    "Celery": {
        "Worker WorkController Beat": "Use app.worker_main(['worker']) or app.start(['beat']).",
        "amqp": "Use app.send_task(), the task_queues setting, or app.connection() for a queue's depth.",
        "events": "Use signals, or the dashboard.",
        "log": "Use the setup_logging signal, or the worker_log_format setting.",
        "steps on_after_fork": "Use the signals worker_init, worker_process_init and worker_shutdown.",
        "user_options config_from_cmdline": "Use environment variables and app.conf.update().",
        "select_queues": "Use the worker's -Q option.",
        "setup_security": "Use the signing_keys setting.",
        "bugreport": "Use `chervil doctor`.",
        "annotations": "Use app.conf.task_annotations.",
        "either prepare_config": "Use app.conf.",
        "clock": "Use app.now().",
        "create_task_cls subclass_with_self": "Use app.Task, or task_cls=.",
        "type_checker": "Use the task option typing.",
        "Pickler": "Use an import of the app's module.",
        "amqp_cls backend_cls control_cls events_cls loader_cls log_cls registry_cls": _SIGNALS,
        "fixups builtin_fixups use_fast_trace_task": _SIGNALS,
    },
    "Task": {
        "Request Strategy start_strategy": "Use hooks such as on_failure, or signals.",
        "bind": "Use app.register_task().",
        "add_around annotate": "Use the task_annotations setting.",
        "from_config": "Use app.conf.",
        "add_trail": "Use the call option add_to_parent.",
        "request_stack": "Use push_request() and pop_request().",
        "send_event": "Use update_state() or progress().",
    },
    "Context": {
        "clear": "Use task.pop_request().",
    },
    "Signature": {
        "TYPES register_type": "Use a function that builds a chain, group or chord.",
        "fromkeys": "Use signature().",
        "election": "Use delay(), with unique_key to have only one job.",
        "stamp_links": "Use stamp(), which reaches callbacks too.",
        "prepare_steps run": "Use freeze() and apply_async().",
        "unchain_tasks": "Use tasks.",
    },
    "composite Signature": {"type": "Use the type of one of its steps."},
    "AsyncResult": {
        "then on_ready": "Use `await result.aget()`, or link a callback.",
        "graph build_graph": "Use collect(), or result.workflow.",
    },
    "ResultSet": {"then on_ready": "Use `await results.aget()`, or a chord."},
    "Control": {
        "Mailbox mailbox": "Use broadcast().",
        "autoscale": "Use pool_grow() and pool_shrink(), or restart the worker with --autoscale.",
        "pool_restart": "Use shutdown(), and start the worker again.",
        "election": "Use delay(), with unique_key to have only one job.",
    },
    "Inspect": {
        "hello": "Use revoked().",
        "memdump memsample objgraph": "Use stats(), or a profiler.",
    },
    "Backend": {
        "client get set delete mget incr expire get_key_for_task get_key_for_group": _REDIS,
        "encode decode encode_result decode_result": "Use store_result() and get_task_meta().",
        "apply_chord on_chord_part_return add_to_chord set_chord_size": "Use chord() and add_to_chord().",
        "cleanup": "Use the result_expires setting.",
    },
    "Connection": {
        "Producer Consumer SimpleQueue SimpleBuffer drain_events transport publish basic_publish basic_get "
        "basic_consume exchange_declare queue_bind queue_delete": (
            "Use app.send_task(), or kombu.Connection(app.conf.broker_url) for messages of your own."
        ),
        "get set keys scan_iter lrange lindex hlen hgetall zcard delete pipeline lock": _REDIS,
    },
}

PARAMETERS = {
    "backend": "Use the app whose result_backend it is.",
    "url": "Use an app of its own for another broker.",
    "lazy": "Use add_to_chord() without it, which sends the member.",
    "chord": "Use chord() to build one.",
    "group_id": "Use group() to build one.",
    "group_index": "Use group() to build one.",
    "type": "Use the task as the first argument.",
    "task": "Use the header and the body to name tasks.",
    "propagate": "Use get(propagate=False) on the header's own result.",
    "subtask_type": "Use chain(), group() or chord().",
    "ready_barrier": "Use get() or aget().",
    "EXCEPTION_STATES": "Use propagate=False, and read the state.",
    "PROPAGATE_STATES": "Use propagate=False, and read the state.",
}


class Unsupported(ChervilError, AttributeError):
    """A member of one of Celery's classes that Chervil does not have."""


class _Refusal:
    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise Unsupported(self._message)


def refusing(kind: str) -> Callable[[Class], Class]:
    """Gives a class the refusals of Celery's class `kind`.

    They are descriptors, since a `__getattr__` would slow the reading of every other attribute.
    """

    def decorate(cls: Class) -> Class:
        for names, advice in MEMBERS[kind].items():
            for name in set(names.split()) - vars(cls).keys():
                setattr(cls, name, _Refusal(f"Chervil has no {kind}.{name}. {advice}"))
        return cls

    return decorate


def refuse(**given: object) -> None:
    """Raises `InvalidOption` for the first of these parameters that has a value."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise InvalidOption(f"The parameter {name} cannot be honoured here. {PARAMETERS[name]}")
