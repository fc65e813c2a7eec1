import json
import os
from pathlib import Path

import django

SECRET_KEY = "only an example"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["notes"] if django.VERSION >= (6,) else ["notes", "django_tasks"]

SQLITE = {
    "ENGINE": "django.db.backends.sqlite3",
    "NAME": Path(__file__).parents[1] / "db.sqlite3",
    "OPTIONS": {"transaction_mode": "IMMEDIATE"},
}
DATABASES = {"default": json.loads(os.environ["DATABASE"]) if "DATABASE" in os.environ else SQLITE}

TASKS = {"default": {"BACKEND": "chervil.contrib.django.backend.ChervilBackend"}}
