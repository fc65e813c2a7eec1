"""Edits django-celery-beat's tables while schedulers run, as its admin pages do."""

import json
from datetime import timedelta

import django

django.setup()

from django.utils import timezone
from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask, SolarSchedule
from shop.models import Event

from tests.support.waiting import wait_until


def runs(name):
    return Event.objects.filter(text=f"counted {name}").count()


def add(name, args=None, **fields):
    return PeriodicTask.objects.create(
        name=name, task="shop.tasks.count_stock", args=args or json.dumps([name]), **fields
    )


def row(name):
    return PeriodicTask.objects.get(name=name)


wait_until(lambda: runs("berlin"))
often = IntervalSchedule.objects.create(every=200_000, period=IntervalSchedule.MICROSECONDS)
add("misfit", args="[1, 2, 3]", interval=often)
add("dawn", solar=SolarSchedule.objects.create(event="sunrise", latitude=52.5, longitude=13.4))
add("later", interval=often, start_time=timezone.now() + timedelta(hours=1))
add("once", clocked=ClockedSchedule.objects.create(clocked_time=timezone.now()), one_off=True)
add("often", interval=often)
paused = add("paused", interval=often, enabled=False)
wait_until(lambda: row("often").total_run_count >= 3 and not row("once").enabled)

while_paused = runs("paused")
paused.enabled = True
paused.save()
wait_until(lambda: runs("paused"))

yearly = row("yearly").crontab
seen = {
    "once": runs("once"),
    "later": runs("later"),
    "paused": while_paused,
    "yearly": [yearly.minute, yearly.hour, yearly.day_of_month, yearly.month_of_year, str(yearly.timezone)],
}
print(json.dumps(seen))
