"""Django's Tasks API, against a running worker."""

import asyncio
from datetime import timedelta
from importlib import import_module

import django
import pytest

django.setup()

from django.utils import timezone
from notes.models import Note
from notes.tasks import count_notes, shout

from chervil.contrib.django.app import app
from tests.support.waiting import wait_until

api = "django.tasks" if django.VERSION >= (6,) else "django_tasks"


def finished(result):
    wait_until(lambda: result.refresh() or result.is_finished)
    return result


announced = []
import_module(f"{api}.signals").task_enqueued.connect(
    lambda task_result, **_: announced.append(task_result.id), weak=False
)

note = Note.objects.create(text="hello")
result = shout.enqueue(note_id=note.pk)
assert (result.status, announced) == ("READY", [result.id])
assert finished(result).return_value == {"text": "HELLO", "attempt": 1}
assert result.enqueued_at <= result.started_at <= result.finished_at
assert (shout.get_result(result.id).kwargs, result.attempts) == ({"note_id": note.pk}, 1)

counted = finished(asyncio.run(count_notes.aenqueue()))
assert (counted.return_value, app.job(counted.id).priority) == (1, 10)

failed = finished(shout.enqueue(-1))
assert failed.status == "FAILED"
assert "Note matching query does not exist" in failed.errors[0].traceback
assert failed.errors[0].exception_class_path.endswith("DoesNotExist")

moment = timezone.now().replace(microsecond=0) + timedelta(hours=1)
deferred = shout.using(run_after=moment).enqueue(note.pk)
assert (app.job(deferred.id).due_at, shout.get_result(deferred.id).status) == (moment, "READY")

for unknown in ("nothing", ""):
    with pytest.raises(import_module(f"{api}.exceptions").TaskResultDoesNotExist):
        shout.get_result(unknown)
print('"done"')
