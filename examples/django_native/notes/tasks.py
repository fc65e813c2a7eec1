from django.db import transaction

from chervil.contrib.django.app import app
from notes.models import Note

try:
    from django.tasks import task
except ImportError:  # before Django 6
    from django_tasks import task


@app.task
def count_words(note_id):
    note = Note.objects.get(pk=note_id)
    note.words = len(note.text.split())
    note.save()
    return note.words


@transaction.atomic
def write(text):
    """The note and its job are committed together, or neither is."""
    return count_words.delay(Note.objects.create(text=text).pk)


@task(takes_context=True)
def shout(context, note_id):
    return {"text": Note.objects.get(pk=note_id).text.upper(), "attempt": context.attempt}


@task(priority=10)
async def count_notes():
    return await Note.objects.acount()
