"""`python -m chervil.as_celery gunicorn proj.wsgi` runs any command with Chervil in Celery's place."""

import os
import sys

from chervil.as_celery import SHADOW

if len(sys.argv) < 2:
    sys.exit("Name a command, as in: python -m chervil.as_celery python manage.py runserver")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SHADOW, os.environ.get("PYTHONPATH")]))
try:
    os.execvp(sys.argv[1], sys.argv[1:])
except OSError as error:
    sys.exit(f"Cannot run {sys.argv[1]}: {error.strerror}.")
