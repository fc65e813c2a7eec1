"""Keeps a chord on one of Celery's backends whole, through a member's rerun and through an outage."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from traceback import walk_tb
from typing import Any

from celery import states
from celery.backends.base import BaseBackend
from celery.backends.cache import CacheBackend
from celery.backends.redis import RedisBackend

from chervil.app.request import current_request
from chervil.contrib.celery.outages import Outage, earns_a_rerun, is_outage
from chervil.contrib.celery.results import stored_state

log = logging.getLogger("chervil.worker")

_DJANGO_DB = "django_celery_results.backends.database"
_DYNAMODB = "celery.backends.dynamodb"  # which imports boto3
_GCS = "celery.backends.gcs"  # which imports Google's clients
# Celery's functions that gather a header's results and send the body. They fail the chord for any error.
_JOINS = ("on_chord_part_return", "trigger_callback", "unlock_chord", "_restore_deps")
_BEYOND_ANY_CHORD = 2**40
_PATIENCE_SECONDS = 60.0
_CLAIM_SECONDS = 86_400  # as long as Celery keeps a chord's number in Firestore

_report_again: ContextVar[Callable[[], object] | None] = ContextVar("celery_chord_report", default=None)


def prepare_recount(backend: Any, task_id: str, group_id: str, body: Any) -> bool:
    """Before a member that may have reported does so again. Returns False if it must not."""
    if isinstance(backend, RedisBackend):
        _withdraw_report(backend, task_id, group_id)
        return True
    if not _only_counts(backend) or stored_state(backend, task_id) not in states.READY_STATES:
        return True
    # Its result is stored just before its count, so nobody knows whether the number includes it.
    _poll_instead(backend, task_id, group_id, backend.app.signature(body))
    return False


def prepare_chain(backend: Any, steps: Iterable[Any] | None) -> None:
    """Before a failure passes down a chain again. Celery reports no step whose failure it finds stored."""
    for step in steps or ():
        task_id, group_id, body = map(step.get("options", {}).get, ("task_id", "group_id", "chord"))
        has_failed = body and task_id and stored_state(backend, task_id) in states.PROPAGATE_STATES
        if has_failed and prepare_recount(backend, task_id, group_id, body):
            backend.forget(task_id)
        if step.get("subtask_type") == "chord" and (inner := step["kwargs"].get("body")):
            prepare_chain(backend, [inner])


def guard(backend: Any) -> None:
    if "on_chord_part_return" not in vars(backend):  # each thread has a backend of its own
        backend.on_chord_part_return = partial(_report, backend)
        backend.chord_error_from_stack = partial(_fail_chord, backend)
        backend.fail_from_current_stack = partial(_fail_body, backend)


def _only_counts(backend: Any) -> bool:
    """Whether it keeps a number for a chord, and not who has reported."""
    counts = getattr(backend, "implements_incr", None)
    if counts is None:  # such as django-celery-results
        counts = type(backend).on_chord_part_return is not BaseBackend.on_chord_part_return
    return counts and not getattr(backend, "counts_members_once", False)


def _withdraw_report(backend: Any, task_id: str, group_id: str) -> None:
    client, key = backend.client, partial(backend.get_key_for_group, group_id)
    if hasattr(backend, "_chord_part_return_script"):
        # Celery 5.7 knows a repeat. But a run that died as it sent the body still has the claim to do so.
        if client.get(key(".c")) not in (None, b"done"):
            client.delete(key(".c"))
        return
    is_ordered = backend._chord_zset
    for report in (client.zrange if is_ordered else client.lrange)(key(".j"), 0, -1):
        if backend.decode(report)[1] == task_id:
            client.zrem(key(".j"), report) if is_ordered else client.lrem(key(".j"), 1, report)


def _poll_instead(backend: Any, task_id: str, group_id: str, body: Any) -> None:
    """Stops an unfinished chord's counter, and has `celery.chord_unlock` wait for its results instead."""
    if counters := _django_counters(backend):
        with _transaction(backend):
            if counter := counters.objects.select_for_update().filter(group_id=group_id).first():
                backend.fallback_chord_unlock(counter.group_result(app=backend.app), body)
                counter.delete()
    elif (header := backend.restore_group(group_id, cache=False)) and _stop_count(backend, task_id, group_id):
        backend.fallback_chord_unlock(header, body)


def _stop_count(backend: Any, task_id: str, group_id: str) -> bool:
    """Puts a chord's number out of reach. Of several members that run again, only the first gets True."""
    key, claim = (backend.get_key_for_chord(group_id, suffix) for suffix in ("", ".polled"))
    if isinstance(backend, CacheBackend):
        if not (backend.client.add(claim, task_id, backend.expires or 0) or backend.get(claim) == task_id):
            return False
        backend.set(key, _BEYOND_ANY_CHORD)
        return True
    if (module := sys.modules.get(_DYNAMODB)) and isinstance(backend, module.DynamoDBBackend):
        change = backend._prepare_inc_count_request(str(key))
        change["UpdateExpression"] += ", polled_by = if_not_exists(polled_by, :member)"
        change["ExpressionAttributeValues"] = {
            ":num": {"N": f"{_BEYOND_ANY_CHORD}"},
            ":member": {"S": task_id},
        }
        change |= {"ConditionExpression": "attribute_exists(id)", "ReturnValues": "ALL_NEW"}
        with suppress(backend.client.exceptions.ConditionalCheckFailedException):  # the chord has finished
            return bool(backend.client.update_item(**change)["Attributes"]["polled_by"]["S"] == task_id)
        return False
    if (module := sys.modules.get(_GCS)) and isinstance(backend, module.GCSBackend):
        document = backend._firestore_document
        try:
            document(claim).create({"polled_by": task_id})
        except module.Conflict:
            if document(claim).get().get("polled_by") != task_id:
                return False
        document(key).set({backend._field_count: _BEYOND_ANY_CHORD}, merge=True)
        for each in (key, claim):
            backend._expire_chord_key(each, _CLAIM_SECONDS)
        return True
    kind = type(backend).__name__
    log.error("The chord %s may never finish: %s cannot say whether it counted %s.", group_id, kind, task_id)
    return False


def _django_counters(backend: Any) -> Any:
    module = sys.modules.get(_DJANGO_DB)
    return module.ChordCounter if module and isinstance(backend, module.DatabaseBackend) else None


def _transaction(backend: Any) -> AbstractContextManager[Any]:
    if not (counters := _django_counters(backend)):
        return nullcontext()
    from django.db import router, transaction

    atomic: AbstractContextManager[Any] = transaction.atomic(using=router.db_for_write(counters))
    return atomic


def _report(backend: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    def again() -> None:
        if prepare_recount(backend, request.id, request.group, request.chord):
            _report(backend, request, *args, **kwargs)

    # django-db deletes its counter before it sends the body. A death or an outage rolls that back.
    token = _report_again.set(None if _django_counters(backend) else again)
    try:
        with _transaction(backend):
            return type(backend).on_chord_part_return(backend, request, *args, **kwargs)
    finally:
        _report_again.reset(token)


def _fail_chord(backend: Any, callback: Any, exc: Any = None) -> Any:
    error, body_id = sys.exception(), str(callback.id)
    if error and _is_from_joining(error) and earns_a_rerun(body_id, error):
        return _recover(error, _report_again.get())
    fail = partial(type(backend).chord_error_from_stack, backend, callback, exc)

    def fail_again() -> Any:
        stored_state(backend, body_id)  # the errbacks come first, and must not run for every try
        prepare_chain(backend, callback.options.get("chain"))
        return fail()

    try:
        return fail()
    except Exception as trouble:
        if not earns_a_rerun(body_id, trouble):
            raise
        outage = trouble
    return _recover(outage, _report_again.get() and fail_again)


def _fail_body(backend: Any, task_id: str, exc: Any = None) -> Any:
    """If Celery cannot send an errback, it drops it and fails the body with the outage."""
    calls = [frame.f_code.co_name for frame, _ in walk_tb(getattr(exc, "__traceback__", None))]
    if calls[1:3] == ["_call_task_errbacks", "apply_async"] and earns_a_rerun(f"errback of {task_id}", exc):
        raise exc
    return type(backend).fail_from_current_stack(backend, task_id, exc)


def _recover(error: BaseException, again: Callable[[], object] | None) -> Any:
    if not again:  # nothing is lost, so the job can run again
        if current_request.get(None):
            raise Outage from error
        raise error
    # Celery deletes the chord's keys as it leaves this call, so a rerun would come too late.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return again()
        except Exception as trouble:
            if not is_outage(trouble) or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _is_from_joining(error: BaseException) -> bool:
    """Celery's own code raises a member's error, which may have the name of an outage."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    is_celerys = frames[-1].f_globals.get("__name__", "").startswith(("celery.", "vine."))
    return frames[0].f_code.co_name in _JOINS and not is_celerys
