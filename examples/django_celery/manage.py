"""A Django project that was written for Celery, and names Chervil nowhere.

python -m chervil.as_celery python manage.py migrate
chervil --as-celery -A proj worker -B
python -m chervil.as_celery python manage.py runserver
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "proj.settings")
    execute_from_command_line(sys.argv)
