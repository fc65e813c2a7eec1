"""Chords that must fail, with a death or an outage at each step of telling them so."""

import json
import sys
from contextlib import suppress

from celery import chord

from tests.apps.celery_on_store import CutBody, add, app, die_once, is_first, total
from tests.frameworks.scripts.counted_chords import migrate
from tests.support.inside import note
from tests.support.waiting import wait_until


def cut_once(backend, method, is_chosen, harm=None):
    """Has the first chosen call of one of the backend's methods meet an outage, or `harm`."""
    whole = getattr(backend, method)

    def cut(*args, **kwargs):
        if is_chosen(*args):
            setattr(backend, method, whole)
            raise harm() if harm else ConnectionError("cut")
        return whole(*args, **kwargs)

    setattr(backend, method, cut)


@app.task(name="doomed")
def doomed(case):
    if is_first(f"doomed {case}"):
        if "stored" in case:
            cut_once(app.backend, "_store_result", lambda task_id, *_: task_id == case)
        elif "reported" in case:
            harm = (lambda: die_once(case)) if "death" in case else None
            cut_once(app.backend, "on_chord_part_return", lambda request, *_: request.id == f"{case}.", harm)
    raise ValueError(case)


@app.task(name="cut_errback", base=CutBody)
def cut_errback(task_id):
    note("errback", task_id)


def send(case):
    member, body = doomed.s(case), total.s().set(task_id=case)
    if "chain" in case:
        member |= add.s(1).set(task_id=f"{case}.")
    if "nested" in case:
        member = add.si(0, 0) | chord([doomed.si(case)], total.s()) | add.s(1).set(task_id=f"{case}.")
    if "errback" in case:
        body.link_error(cut_errback.s())
    if "polled" in case:
        app.backend.fallback_chord_unlock(app.GroupResult(f"{case}.", [member.delay()]), body, countdown=0.1)
    else:
        chord([member], body).delay()
    return app.AsyncResult(case)


CASES = [
    "outage-as-it-is-stored",
    "outage-as-it-is-stored-when-polled",
    "outage-as-a-chain-is-reported",
    "death-as-a-chain-is-reported",
    "outage-as-a-nested-one-is-reported",
    "outage-as-its-errback-is-sent",
]

if __name__ == "__main__":
    migrate()
    sent = {case: send(case) for case in CASES}
    with suppress(AssertionError):  # the test names those that are left
        wait_until(lambda: all(each.ready() for each in sent.values()), 30)
    sys.stdout.write(json.dumps({case: repr(each.result) for case, each in sent.items()}))
