"""Uses the shop as its customers would, and prints all that can be seen afterwards."""

import json
import sys

import django

django.setup()

import celery
from django.test import Client
from django_celery_results.models import TaskResult
from shop.models import Event, Order

from tests.support.waiting import wait_until

browser = Client()


def outcome(response):
    def ended():
        status = browser.get(f"/status/{response.json()['task']}").json()
        return status["state"] in ("SUCCESS", "FAILURE") and status

    return wait_until(ended, 40)


def events():
    return list(Event.objects.values_list("text", flat=True))


outcomes = [outcome(browser.post("/buy", {"total": total})) for total in ("19.90", "5000")]
outcomes.append(outcome(browser.post("/report")))
wait_until(lambda: events().count("counted berlin") >= 2 and len(set(events())) >= 6, 40, events)
columns = ("task_name", "status", "task_args", "task_kwargs", "content_type", "content_encoding")
rows = TaskResult.objects.filter(task_name__in=["shop.tasks.charge", "shop.tasks.price"])
seen = {
    "library": celery.Celery.__module__.partition(".")[0],
    "outcomes": outcomes,
    "paid": list(Order.objects.order_by("pk").values_list("is_paid", flat=True)),
    "events": [*sorted(each for each in events() if each != "counted berlin"), "counted berlin"],
    "rows": sorted([*row[:-1], repr(json.loads(row[-1]))] for row in rows.values_list(*columns, "result")),
}
json.dump(seen, sys.stdout)
