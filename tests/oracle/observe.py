"""What programs use to look at their work once nothing more will run."""

import time
from functools import cache

from redis import Redis

from tests.oracle import ledger
from tests.oracle.app import MODE, QUEUES, SETTINGS, app, marker, results

PATIENCE = 20


def settle():
    """Returns when nothing more will run, delayed calls aside.

    The worker runs one task at a time, in order. So if none starts or ends between sending a marker and
    getting its result, none was waiting. Our worker may send what follows a task after the task has ended,
    so its server must be idle too.
    """
    deadline = time.monotonic() + PATIENCE
    while MODE.worker:
        if time.monotonic() > deadline:
            raise SystemExit("The worker never came to rest.")
        if MODE.worker == "chervil" and _has_work():
            time.sleep(0.002)
            continue
        before = ledger.size()
        marker.delay().get(timeout=PATIENCE, interval=0.002)
        if ledger.size() == before:
            return


def _has_work():
    if "broker_transport" in SETTINGS:
        from chervil.contrib.celery.records import client_of

        counts = client_of(app).store.count()
        return any(counts.get(queue, {}).keys() & {"waiting", "active"} for queue in QUEUES)
    if "store_url" in SETTINGS:
        from chervil.operations import queue_summaries

        served = [queue.counts for queue in queue_summaries(app) if queue.name in QUEUES]
        return any(counts["waiting"] or counts["active"] for counts in served)
    return _broker().exists("chervil.leases", *QUEUES)


@cache
def _broker():
    return Redis.from_url(SETTINGS["broker_url"])


def settled(result):
    settle()
    return result


def value(result):
    """For a call that is sure to end, however long it is delayed."""
    return result.get(timeout=PATIENCE, propagate=False, interval=0.002)


def ending(result):
    """The value, or "failed", or "no result" for a call that never ran or never gave one."""
    if isinstance(result, results.ResultSet):
        return [ending(member) for member in result.results]
    state = result.state
    return result.result if state == "SUCCESS" else "failed" if state == "FAILURE" else "no result"


def run(workflow, **options):
    """Sends a signature and gives its `ending`. Eager workflows raise their failures from the call."""
    try:
        return ending(settled(workflow.apply_async(**options)))
    except (ValueError, KeyError):
        if MODE.worker:
            raise
        return "failed"


def status(result):
    settle()
    return result.state, result.result


def tree(result):
    """The ids of a result, of its members and of its parents."""
    if result is None:
        return None
    own = [tree(member) for member in result.results] if isinstance(result, results.ResultSet) else result.id
    return own if result.parent is None else {"is": own, "after": tree(result.parent)}


def in_order():
    """The notes so far, for a program in which their order matters."""
    settle()
    return ledger.read("note")


def kind(error):
    """The name of an error's class, or of its base where ours is more specific than Celery's."""
    own = type(error)
    return (own.__base__ if own.__name__ in ("PlannedRetry", "Replaced") else own).__name__


def refuses(error_class, function, *args, **kwargs):
    """Whether the call raises what `except error_class` would catch."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return isinstance(error, error_class)
    return False


def raised(function, *args, **kwargs):
    """The name of what the call raises. The two libraries word their messages differently."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
    return None
