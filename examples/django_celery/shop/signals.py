from celery import signals

from shop.models import note


@signals.before_task_publish.connect
def name_the_tenant(headers, **kwargs):
    headers["tenant"] = "acme"


@signals.task_retry.connect
def note_retry(sender, request, reason, **kwargs):
    note(f"{sender.name} retries after attempt {request.retries}: {reason.exc!r}")


@signals.task_failure.connect
def note_failure(sender, exception, args, **kwargs):
    note(f"{sender.name}{tuple(args)} failed: {exception!r}")
