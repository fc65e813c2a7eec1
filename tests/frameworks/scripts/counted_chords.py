"""Chords on a backend that keeps only a number for each, with a death or an outage at each step of a report.

For `django-db`, this module is also the project's settings.
"""

import json
import os
import sys

from celery import Task, chord, signals

from tests.apps.celery_on_store import app, die_once, is_first
from tests.support.inside import folder, note

SECRET_KEY = "unused"
INSTALLED_APPS = ["django_celery_results"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": folder() / "results.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30},
    }
}
CASES = ["before its count", "after its count", "as it sends the body", "outage", "lost reply"]

if uses_django := app.conf.result_backend == "django-db":
    import django

    os.environ["DJANGO_SETTINGS_MODULE"] = __name__
    django.setup()


class Body(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        if kwargs["case"] == "as it sends the body":
            die_once(kwargs["case"])
        if kwargs["case"] == "outage" and is_first("outage"):
            raise ConnectionError("cut")
        return super().apply_async(args, kwargs, **options)


@app.task(name="body", base=Body)
def body(numbers, case):
    note("body", case)
    return sum(numbers)


@app.task(name="member")
def member(number, case=None):
    if case == "before its count" and is_first(case):
        app.backend.on_chord_part_return = lambda *_: die_once("uncounted")
    if case == "lost reply" and is_first(case):
        report = app.backend.on_chord_part_return

        def lose_reply(*args):
            app.backend.on_chord_part_return = report
            report(*args)
            raise ConnectionError("cut")

        app.backend.on_chord_part_return = lose_reply
    return number


@signals.task_postrun.connect
def after(args, **_):
    if "after its count" in args:
        die_once("counted")


def migrate():
    if uses_django:
        from django.core.management import call_command

        call_command("migrate", verbosity=0)


if __name__ == "__main__":
    migrate()
    sent = {
        case: chord([member.s(1, case), member.s(2).set(countdown=2 * (case == "lost reply"))])(
            body.s(case=case)
        )
        for case in CASES
    }
    sys.stdout.write(json.dumps({case: each.get(timeout=40, interval=0.05) for case, each in sent.items()}))
