"""A Django project on Celery itself, with django-celery-results. Its settings are in this module too."""

import os
import sys

from celery import Celery, shared_task

SECRET_KEY = "unused"
INSTALLED_APPS = ["django_celery_results"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["DATABASE"]}}
CELERY_BROKER_URL = os.environ["BROKER"]
CELERY_RESULT_BACKEND = "django-db"
CELERY_RESULT_EXTENDED = True

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.frameworks.scripts.real_celery_django"
app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()


@shared_task(name="count")
def count():
    """Returns whether the last task's connection was left open, and the results so far."""
    from django.db import connection
    from django_celery_results.models import TaskResult

    return connection.connection is not None, list(TaskResult.objects.values_list("task_name", flat=True))


if __name__ == "__main__":
    import django
    from django.core.management import call_command

    django.setup()
    call_command("migrate", verbosity=0)
    sys.stdout.write(repr([count.delay().get(timeout=60, interval=0.05) for _ in range(2)]))
