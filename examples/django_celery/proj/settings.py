import os
from pathlib import Path

from celery.schedules import crontab

DEBUG = True
ALLOWED_HOSTS = ["localhost", "testserver"]
SECRET_KEY = "only an example"
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["django_celery_beat", "django_celery_results", "shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).parents[1] / "db.sqlite3",
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 20},
    }
}

CELERY_BROKER_URL = os.environ.get("REDIS_URL", "redis://localhost/0")
CELERY_RESULT_BACKEND = "django-db"
CELERY_RESULT_EXTENDED = True
CELERY_TIMEZONE = "Europe/Berlin"
CELERY_TASK_TIME_LIMIT = 60
CELERY_TASK_ROUTES = {"shop.tasks.send_receipt": {"queue": "mail"}}
CELERY_BEAT_SCHEDULE = {
    "stock": {"task": "shop.tasks.count_stock", "schedule": 1.0, "args": ["berlin"]},
    "yearly": {"task": "shop.tasks.count_stock", "schedule": crontab(0, 3, "*", 29, 2), "args": ["all"]},
}
