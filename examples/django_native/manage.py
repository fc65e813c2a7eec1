"""A Django project whose jobs live in its own database, and commit with its rows.

export DJANGO_SETTINGS_MODULE=mysite.settings
python manage.py migrate
chervil -A chervil.contrib.django.app worker
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
    execute_from_command_line(sys.argv)
