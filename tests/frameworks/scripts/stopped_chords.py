"""A chord with a member that is stuck once it has reported, until its worker is stopped."""

import sys

from celery import Task, chord, signals

from tests.apps.celery_on_store import app, is_first
from tests.frameworks.scripts.counted_chords import migrate
from tests.support.inside import note, wait_for_gate


def stick_once():
    if is_first("stuck"):
        note("stuck")
        wait_for_gate("never")


class Body(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        if kwargs["case"] == "as it sends the body":
            stick_once()
        return super().apply_async(args, kwargs, **options)


@app.task(name="stopped_body", base=Body)
def body(numbers, case):
    note("total", numbers)
    return sum(numbers)


@app.task(name="stopped_member", bind=True)
def member(task, number, case):
    note("redelivered", bool(task.request.delivery_info["redelivered"]))
    return number


@signals.task_postrun.connect
def after(args, **_):
    if "once it has counted" in args:
        stick_once()


if __name__ == "__main__":
    migrate()
    case = sys.argv[1]
    result = chord([member.s(1, case), member.s(2, case)])(body.s(case=case))
    sys.stdout.write(str(result.get(timeout=40, interval=0.05)))
